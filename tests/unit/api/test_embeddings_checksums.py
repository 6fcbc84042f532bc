"""`Embeddings` verifies a checkpoint's files lazily, so that a lookup in a large table is fast."""

import shutil
from unittest.mock import patch

import pytest

from shardvec import Embeddings, UserError
from shardvec.sharding.checkpoint import reader
from tests.small_limits import use_small_limits


@pytest.fixture(scope="module")
def run_with_many_files(train_model, sgns_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("many_files")
    with use_small_limits():
        return train_model("sgns", run_dir, *sgns_overrides, "train.stop_at_step=1")


def list_table_files(run_dir):
    return sorted(run_dir.glob("checkpoints/*/rank-*"))


def test_a_lookup_verifies_only_the_files_that_it_reads(run_with_many_files):
    with (
        patch.object(reader, "compute_crc32", wraps=reader.compute_crc32) as compute_crc32,
        Embeddings(run_with_many_files) as embeddings,
    ):
        assert embeddings["t3_é1"].any()
        assert "keys" not in vars(embeddings), "the lookup loaded the list of all keys"

    verified_names = [call.args[0].name for call in compute_crc32.call_args_list]
    assert sum(name.startswith("rank-") for name in verified_names) <= 2
    assert len(list_table_files(run_with_many_files)) > 8


def test_a_lookup_in_a_corrupt_file_is_an_error(run_with_many_files, tmp_path):
    run_dir = shutil.copytree(run_with_many_files, tmp_path / "run")
    table_file = list_table_files(run_dir)[2]
    table_file.write_bytes(table_file.read_bytes()[:-4] + b"XXXX")

    with Embeddings(run_dir) as embeddings, pytest.raises(UserError, match="fails its checksum"):
        embeddings[embeddings.keys]
