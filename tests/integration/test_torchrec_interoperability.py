"""Interoperability with custom training loops and with TorchRec's checkpoints."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from shardvec import Embeddings, UserError
from shardvec.sharding.checkpoint.dcp import DcpTableReader
from shardvec.sharding.comm.communicator import SINGLE_PROCESS
from tests.support import (
    ROOT,
    create_torchrun_command,
    read_doc_example,
    read_vectors_by_key,
    run_command,
    run_shardvec,
)

EMBEDDING_PROGRAM = ROOT / "tests/sharding/embedding_program.py"


def test_sharded_embedding_matches_pytorch_and_resumes_on_other_rank_counts(tmp_path):
    for rank_count in (3, 1, 2):
        run_command(create_torchrun_command(rank_count, EMBEDDING_PROGRAM, "module", tmp_path))

    # One checkpoint for each of the three optimizers, and one for the subgroup.
    assert len(list(tmp_path.glob("*/step-*"))) == 4


def test_documented_training_loop_is_under_60_lines():
    assert len(read_doc_example("torchrec.md", "python").splitlines()) < 60


def test_documented_training_loop_converges_and_resumes(tmp_path):
    (tmp_path / "loop.py").write_text(read_doc_example("torchrec.md", "python"))

    first_losses = run_command(create_torchrun_command(2, "loop.py"), cwd=tmp_path).stdout.split()
    resumed_losses = run_command(create_torchrun_command(3, "loop.py"), cwd=tmp_path).stdout.split()

    assert float(first_losses[0]) > 0.6
    assert float(first_losses[-1]) < 0.2
    assert float(resumed_losses[0]) < 0.2


@pytest.fixture(scope="module")
def export_directory(click_overrides, tmp_path_factory):
    """A directory with a `run`, its TorchRec-format `shardvec_export`, and its tables as npy."""
    directory = tmp_path_factory.mktemp("torchrec")
    run_directory = directory / "run"
    export_path = directory / "shardvec_export"
    run_shardvec(
        "train", "dcnv2", *click_overrides, "model.dim=8", f"run_dir={run_directory}", "--nproc=3"
    )
    run_shardvec("export", run_directory, export_path, "--format=torchrec", "--nproc=3")
    for table in ("user", "item"):
        np.save(directory / f"{table}.npy", Embeddings(run_directory, table).to_numpy())
    return directory


def test_tables_survive_a_round_trip_through_torchrec(export_directory, click_overrides, tmp_path):
    # The program checks the exported rows in TorchRec, and adds 1 to the `user` table.
    run_command(create_torchrun_command(2, EMBEDDING_PROGRAM, "torchrec", export_directory))
    torchrec_checkpoint = export_directory / "torchrec_checkpoint"
    # `user` is matched by key, and `item`, which has no key file, by row index.
    shutil.copy(export_directory / "shardvec_export/user.keys.json", torchrec_checkpoint)

    run_shardvec(
        "train",
        "dcnv2",
        *click_overrides,
        "model.dim=8",
        "data.features.item={mapping: identity, size: 30}",
        f"run_dir={tmp_path}",
        f"warm_start.source={torchrec_checkpoint}",
        "warm_start.freeze=[user,item]",
        "--nproc=3",
    )

    original_users = read_vectors_by_key(export_directory / "run", "user")
    imported_users = read_vectors_by_key(tmp_path, "user")
    expected_user_rows = np.array(list(original_users.values())) + 1
    actual_user_rows = [imported_users[key] for key in original_users]
    np.testing.assert_array_equal(actual_user_rows, expected_user_rows)

    expected_item_rows = np.load(export_directory / "item.npy")
    np.testing.assert_array_equal(Embeddings(tmp_path, "item").to_numpy(), expected_item_rows)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def export_copy(export_directory, tmp_path):
    return shutil.copytree(export_directory / "shardvec_export", tmp_path / "copy")


def test_pickled_code_in_a_tensor_file_is_not_executed(export_copy, tmp_path):
    marker_path = tmp_path / "executed"
    for tensor_path in export_copy.glob("*.distcp"):
        torch.save(CreatesFileWhenUnpickled(marker_path), tensor_path)

    with pytest.raises(UserError, match="something other than tensors"):
        next(DcpTableReader(export_copy).iterate_blocks("user", SINGLE_PROCESS))

    assert not marker_path.exists()


def test_pickled_code_in_the_metadata_is_not_executed(export_copy, tmp_path):
    marker_path = tmp_path / "executed"
    (export_copy / ".metadata").write_bytes(pickle.dumps(CreatesFileWhenUnpickled(marker_path)))

    with pytest.raises(UserError, match="cannot be read"):
        DcpTableReader(export_copy)

    assert not marker_path.exists()
