"""Training in `ShardedShuffleOrder`, which is otherwise used only for gigabytes of data."""

import pytest

from shardvec.trainer.data.shuffling import RowShuffleOrder
from shardvec.trainer.tasks.dense import loader
from tests.support import assert_same_state, read_stored_state, read_summary


@pytest.fixture(scope="module", params=[False, True], ids=["in memory", "paged"])
def partitioned_overrides(request, click_overrides, click_log, tmp_path_factory):
    """Overrides for a small log, with limits patched so that it is shuffled in partitions."""
    is_paged = request.param
    directory = tmp_path_factory.mktemp("partitioned")
    header, *rows = click_log.read_text().splitlines(keepends=True)
    (directory / "train.csv").write_text(header + "".join(rows[:10_000]) * 4)
    (directory / "valid.csv").write_text(header + "".join(rows[10_000:]))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(loader, "PARTITIONED_SHUFFLE_MIN_BYTES", 0)
        monkeypatch.setattr(loader, "is_too_large_for_memory", lambda *_: is_paged)
        monkeypatch.setattr(RowShuffleOrder, "WINDOW", 1000)
        # Training fails if it falls back to this order.
        monkeypatch.setattr(RowShuffleOrder, "get_row_indices", None)
        yield [
            *click_overrides,
            f"data.train={directory}/train.csv",
            f"data.valid={directory}/valid.csv",
            "train.epochs=1",
        ]


@pytest.fixture(scope="module")
def uninterrupted_run(train_model, partitioned_overrides, tmp_path_factory):
    return train_model("dcnv2", tmp_path_factory.mktemp("uninterrupted"), *partitioned_overrides)


@pytest.mark.any_device
def test_model_learns(uninterrupted_run):
    assert read_summary(uninterrupted_run)["metrics"]["auc"] > 0.7


def test_resumed_run_equals_the_uninterrupted_run(
    train_model, partitioned_overrides, uninterrupted_run, tmp_path
):
    train_model("dcnv2", tmp_path, *partitioned_overrides, "train.stop_at_step=50")
    train_model("dcnv2", tmp_path, *partitioned_overrides)

    assert_same_state(read_stored_state(tmp_path), read_stored_state(uninterrupted_run))
