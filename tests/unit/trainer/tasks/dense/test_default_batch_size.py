"""The batch size of a dense model for which `train.batch_size` is not set."""

import pytest

from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory
from shardvec.trainer.tasks.dense.model import DenseDefinition
from tests.support import read_summary


def read_train_settings(run_dir):
    return RunDirectory(run_dir).read_state().config["train"]


@pytest.mark.parametrize(
    ("example_count", "rank_count", "has_gpu", "expected"),
    [
        (12_000, 8, True, 93),
        (10**9, 2, False, 4096),
        (10**9, 1, True, 8192),
        (10**9, 32, True, 32 * 8192),
    ],
)
def test_the_batch_size_grows_with_the_devices_as_far_as_the_data_allows(
    click_overrides, tmp_path, example_count, rank_count, has_gpu, expected
):
    model = load_model("dcnv2", [*click_overrides, f"run_dir={tmp_path}"])
    data = model.load_or_prepare_data()
    data.summary.examples["train"] = example_count

    assert model.get_batch_size(data, rank_count, has_gpu) == expected


def test_a_resumed_run_retains_its_batch_size(train_model, click_overrides, tmp_path, monkeypatch):
    # The first job gets another default, as it would on other hardware.
    with monkeypatch.context() as patch:
        patch.setattr(DenseDefinition, "get_batch_size", lambda *_: 400)
        train_model("dcnv2", tmp_path, *click_overrides, "train.stop_at_step=3")
        initial_settings = read_train_settings(tmp_path)

    train_model("dcnv2", tmp_path, *click_overrides)

    resumed_settings = read_train_settings(tmp_path)
    assert resumed_settings == initial_settings | {"stop_at_step": None}
    assert resumed_settings["batch_size"] == 400
    assert read_summary(tmp_path)["step"] == 12_000 // 400
