"""Saving, loading, verifying and deleting checkpoints, on a single rank."""

import json
import os
import shutil
import zlib

import numpy as np
import pytest
import torch

from shardvec.sharding.checkpoint import saver as saver_module
from shardvec.sharding.checkpoint.directory import CheckpointDirectory
from shardvec.sharding.checkpoint.loader import load_dense, load_tables
from shardvec.sharding.checkpoint.reader import Checkpoint
from shardvec.sharding.checkpoint.saver import CheckpointSaver
from shardvec.sharding.checkpoint.writer import CheckpointContents
from shardvec.sharding.errors import UserError
from shardvec.sharding.memory import get_available_host_bytes
from shardvec.sharding.planner import StorageSpec, TableSpec
from shardvec.sharding.tables.sharded import ShardedTables

LARGE_TABLE = "a/b c"  # Not a valid file name.
SMALL_TABLE = "small"


def create_random_tables(world, seed) -> ShardedTables:
    specs = [TableSpec(LARGE_TABLE, 5000, 1.0), TableSpec(SMALL_TABLE, 3, 1.0)]
    return ShardedTables(world, specs, StorageSpec(6, "rowwise_adagrad"), seed)


def get_newest_intact_step(directory: CheckpointDirectory) -> int:
    with directory.open_first_intact(directory.list_steps(), Checkpoint.verify_files) as checkpoint:
        return checkpoint.manifest.step


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate_last_byte(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.fixture
def tables(world) -> ShardedTables:
    return create_random_tables(world, seed=0)


@pytest.fixture
def directory(tmp_path) -> CheckpointDirectory:
    return CheckpointDirectory(tmp_path)


@pytest.fixture(autouse=True)
def saver(tables: ShardedTables, directory: CheckpointDirectory, monkeypatch) -> CheckpointSaver:
    """An asynchronous saver that has saved steps 1 and 2, each in several files.

    In each checkpoint, the small table's optimizer state and the dense scalar equal the step.
    """
    monkeypatch.setattr("shardvec.sharding.checkpoint.writer.MAX_FILE_BYTES", 100_000)
    saver = CheckpointSaver(tables, directory, keep=2, overlap=True)
    for step in (1, 2):
        tables.shards[SMALL_TABLE].tensors["state"].fill_(step)
        saver.save_checkpoint(CheckpointContents(step, {}, dense={"scalar": torch.tensor(step)}))
    saver.wait_for_save()
    return saver


def test_large_table_spans_several_files(directory: CheckpointDirectory):
    checkpoint = Checkpoint(directory.get_step_path(2))

    assert len(checkpoint.manifest.tables[LARGE_TABLE].chunks) > 1


def test_load_tables_restores_weights_and_optimizer_state(
    world, tables: ShardedTables, directory: CheckpointDirectory
):
    restored_tables = create_random_tables(world, seed=1)

    load_tables(Checkpoint(directory.get_step_path(2)), restored_tables)

    for name, shard in tables.shards.items():
        restored_tensors = restored_tables.shards[name].tensors
        torch.testing.assert_close(restored_tensors, shard.tensors, rtol=0, atol=0)


def test_load_dense_restores_dense_tensors(directory: CheckpointDirectory):
    dense_tensors = load_dense(Checkpoint(directory.get_step_path(2)))

    torch.testing.assert_close(dense_tensors, {"scalar": torch.tensor(2)})


def test_asynchronous_save_is_unaffected_by_later_updates(directory: CheckpointDirectory):
    state = Checkpoint(directory.get_step_path(1)).read_rows(SMALL_TABLE, np.arange(3), "state")

    assert state.tolist() == [1, 1, 1]


def test_save_is_synchronous_without_memory_for_a_snapshot(
    tables: ShardedTables, directory: CheckpointDirectory, monkeypatch
):
    monkeypatch.setattr(
        saver_module, get_available_host_bytes.__name__, lambda local_rank_count: 1000
    )

    CheckpointSaver(tables, directory, keep=2, overlap=True).save_checkpoint(
        CheckpointContents(3, {})
    )

    assert directory.list_steps() == [3, 2]


def test_file_permissions_follow_the_umask(directory: CheckpointDirectory):
    umask = os.umask(0)
    os.umask(umask)

    permissions = {path.stat().st_mode & 0o777 for path in directory.get_step_path(2).iterdir()}

    assert permissions == {0o666 & ~umask}


@pytest.mark.parametrize("damage_file", [flip_bit, os.unlink, truncate_last_byte])
def test_any_damaged_file_is_logged_and_the_previous_checkpoint_is_used(
    directory: CheckpointDirectory, damage_file, caplog
):
    for path in sorted(directory.get_step_path(2).iterdir()):
        original_bytes = path.read_bytes()
        damage_file(path)
        caplog.clear()

        assert get_newest_intact_step(directory) == 1
        # Without the suffix, because a damaged manifest.crc32 is reported as manifest.json.
        assert str(path.with_suffix("")) in caplog.text

        path.write_bytes(original_bytes)


def test_opening_fails_if_every_checkpoint_is_damaged(directory: CheckpointDirectory):
    for step in (1, 2):
        flip_bit(directory.get_step_path(step) / "dense.safetensors")

    with pytest.raises(UserError, match="no intact checkpoint"):
        get_newest_intact_step(directory)


def test_retention_keeps_protected_and_open_checkpoints(
    saver: CheckpointSaver, directory: CheckpointDirectory
):
    with directory.open_first_intact([2], Checkpoint.verify_files):
        for step in (3, 4, 5):
            saver.save_checkpoint(CheckpointContents(step, {}, protected_steps=(1,)), wait=True)

        assert directory.list_steps() == [5, 4, 2, 1]


def test_retention_deletes_an_expired_checkpoint_once_it_is_closed(
    saver: CheckpointSaver, directory: CheckpointDirectory
):
    with directory.open_first_intact([2], Checkpoint.verify_files):
        for step in (3, 4, 5):
            saver.save_checkpoint(CheckpointContents(step, {}, protected_steps=(1,)), wait=True)

    saver.save_checkpoint(CheckpointContents(6, {}, protected_steps=(1,)), wait=True)

    assert sorted(directory.path.iterdir()) == [directory.get_step_path(step) for step in (1, 5, 6)]


def test_non_finite_table_is_not_committed(
    tables: ShardedTables, saver: CheckpointSaver, directory: CheckpointDirectory
):
    tables.shards[SMALL_TABLE].tensors["weight"][1, 2] = float("nan")
    saver.save_checkpoint(CheckpointContents(3, {}))

    with pytest.raises(UserError, match="small/weight is not finite"):
        saver.wait_for_save()

    assert directory.list_steps() == [2, 1]
    assert len(list(directory.path.iterdir())) == 2


def test_newer_format_version_is_not_treated_as_damage(directory: CheckpointDirectory):
    manifest_path = directory.get_step_path(2) / "manifest.json"
    manifest_path.write_text(json.dumps({"format_version": 99}))
    checksum = zlib.crc32(manifest_path.read_bytes())
    manifest_path.with_suffix(".crc32").write_text(f"{checksum}\n")

    with pytest.raises(UserError, match="Upgrade Shardvec"):
        get_newest_intact_step(directory)


def test_manually_deleted_checkpoint_is_not_listed(directory: CheckpointDirectory):
    shutil.rmtree(directory.get_step_path(2))

    assert directory.list_steps() == [1]
