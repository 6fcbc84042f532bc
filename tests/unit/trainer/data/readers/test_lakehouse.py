"""A Delta table consists of the files that its transaction log lists, not of all its files."""

import json

import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import read_rows, write_input

CURRENT_ROWS = [["x"], ["y"]]
INITIAL_ACTIONS = [{"add": {"path": "a.parquet"}}, {"add": {"path": "b.parquet"}}]
COMPACTION_ACTIONS = [
    {"remove": {"path": "a.parquet"}},
    {"remove": {"path": "b.parquet"}},
    {"add": {"path": "a%20b.parquet"}},
]


def get_log_path(table_directory, version, suffix):
    return table_directory / "_delta_log" / f"{version:020}.{suffix}"


def write_commit(table_directory, version, actions):
    text = "\n".join(json.dumps(action) for action in actions)
    write_input(get_log_path(table_directory, version, "json"), text)


@pytest.fixture
def table_directory(tmp_path):
    """A table with one current file, the two files that it replaced, and an uncommitted file."""
    directory = tmp_path / "table"
    (directory / "_delta_log").mkdir(parents=True)
    users_by_file = {"a": ["x"], "b": ["y"], "a b": ["x", "y"], "uncommitted": ["z"]}
    for name, users in users_by_file.items():
        write_input(directory / f"{name}.parquet", pa.table({"user": users}))

    write_commit(directory, 0, INITIAL_ACTIONS)
    write_commit(directory, 1, COMPACTION_ACTIONS)
    return directory


@pytest.mark.parametrize("pattern", [".", "*.parquet"], ids=["directory", "glob"])
def test_removed_and_uncommitted_files_are_skipped(table_directory, pattern):
    assert read_rows(table_directory / pattern, ["user"]) == CURRENT_ROWS


def test_log_is_replayed_from_its_checkpoint(table_directory):
    get_log_path(table_directory, 0, "json").unlink()
    checkpoint = pa.Table.from_pylist(INITIAL_ACTIONS)
    write_input(get_log_path(table_directory, 0, "checkpoint.parquet"), checkpoint)

    assert read_rows(table_directory, ["user"]) == CURRENT_ROWS


def test_deletion_vectors_are_rejected(table_directory):
    action = {"add": {"path": "a%20b.parquet", "deletionVector": {"cardinality": 1}}}
    write_commit(table_directory, 2, [action])

    with pytest.raises(UserError, match="deletion vectors"):
        read_rows(table_directory, ["user"])
