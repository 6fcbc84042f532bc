import pytest

from shardvec.trainer.runs.run_directory import RunDirectory


@pytest.fixture(scope="session")
def markup_keys():
    """Keys that a report would misrender if it read them as HTML, SVG or TeX, or as ASCII."""
    return ["<script>x()</script>", "$a^b$", "</svg>&amp;", "数学"]


@pytest.fixture(scope="session")
def monitored_run(train_model, markup_keys, tmp_path_factory):
    """A click model's run that was stopped at step 40, and resumed with a trace of two steps."""
    directory = tmp_path_factory.mktemp("monitored")
    rows = (f"{int(index % 4 < index % 5)},{markup_keys[index % 4]}\n" for index in range(2000))
    (directory / "log.csv").write_text("y,key\n" + "".join(rows))
    overrides = [
        f"data.train={directory}/log.csv",
        "data.label=y",
        "data.split.valid=0.5",
        "train.epochs=2",
    ]

    run_dir = directory / "run"
    train_model("dcnv2", run_dir, *overrides, "train.stop_at_step=40", exchanges=True)
    train_model("dcnv2", run_dir, *overrides, "train.trace_steps=2", exchanges=True)
    return RunDirectory(run_dir)
