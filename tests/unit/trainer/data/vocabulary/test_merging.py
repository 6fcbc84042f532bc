"""A vocabulary that is merged from many parts and buckets equals one that is built in memory."""

from collections import Counter

import pyarrow as pa
import pytest

from shardvec.trainer.features.id_maps import Vocabulary, get_index_path
from shardvec.trainer.features.key_files import read_counts, read_keys, write_keys
from tests.prepared_data import (
    format_csv,
    generate_multipart_table,
    prepare_multipart_log,
    write_input,
)
from tests.small_limits import use_small_limits

TABLE = generate_multipart_table()
MIN_COUNT = 2


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    """The merged vocabulary of the column `user`."""
    directory = tmp_path_factory.mktemp("merging")
    path = write_input(directory / "log.csv", format_csv(TABLE))
    with use_small_limits():
        dataset = prepare_multipart_log(path, directory, f"data.min_count={MIN_COUNT}")
    return dataset.get_key_file("user")


def test_frequent_keys_are_sorted_by_descending_count_and_then_by_bytes(key_file):
    counts = Counter(TABLE["user"].drop_null().to_pylist())
    expected_keys = [key for key in counts if counts[key] >= MIN_COUNT]
    expected_keys.sort(key=lambda key: (-counts[key], key.encode()))

    assert read_keys(key_file).to_pylist() == expected_keys
    assert read_counts(key_file).tolist() == [counts[key] for key in expected_keys]


def test_file_is_identical_to_one_that_is_written_sequentially(key_file, tmp_path):
    batch = pa.record_batch({"key": read_keys(key_file), "count": read_counts(key_file)})
    write_keys(tmp_path / "keys", [batch])
    assert key_file.read_bytes() == (tmp_path / "keys").read_bytes()


def test_stored_index_maps_every_key_to_its_id(key_file):
    keys = read_keys(key_file)
    assert get_index_path(key_file).exists()
    assert Vocabulary(key_file).lookup_ids(keys).tolist() == list(range(len(keys)))
