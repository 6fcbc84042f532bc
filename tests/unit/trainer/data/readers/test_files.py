"""Expanding directories and globs into input files, each of which is read exactly once."""

import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import (
    CORPUS_LINES,
    UNKNOWN_KEY,
    decode_columns,
    decode_lines,
    prepare_click_files,
    prepare_corpus_files,
    write_input,
)


@pytest.mark.parametrize("pattern", ["corpus", "corpus/**/*.txt"])
def test_files_are_read_in_path_order_and_each_ends_a_line(tmp_path, pattern):
    (tmp_path / "corpus/z").mkdir(parents=True)
    write_input(tmp_path / "corpus/1.txt", "b a é b")
    write_input(tmp_path / "corpus/z/2.txt", "b a")
    write_input(tmp_path / "corpus/.DS_Store", b"\0\1")

    assert decode_lines(prepare_corpus_files(tmp_path / pattern)) == CORPUS_LINES


def test_columns_are_the_union_of_hive_partitions_and_all_files(tmp_path):
    # `lr=1` is above the table's directory, so it is not a partition.
    table_directory = tmp_path / "lr=1/log"
    partitions = [(1, "de", {}), (2, "n%2Fa", {"site": ["s", "t"]}), (3, "de", {})]
    for day, country, extra_columns in partitions:
        directory = table_directory / f"day=2024-01-0{day}/country={country}"
        directory.mkdir(parents=True)
        columns = {"click": [0, 1], "user": [f"u{day}", "v"]} | extra_columns
        write_input(directory / "part-0", pa.table(columns))

    dataset = prepare_click_files(table_directory, "data.split={valid: 0.3, by: time, time: day}")

    assert decode_columns(dataset) == {
        "click": [0, 1, 0, 1],
        "user": ["u1", "v", "u2", "v"],
        "country": ["de", "de", "n/a", "n/a"],
        "site": [None, None, "s", "t"],
    }
    assert decode_columns(dataset, "valid")["user"] == [UNKNOWN_KEY, "v"]


@pytest.mark.parametrize("pattern", ["{log}", "[{log},{log}/part-3.csv]", "{log}/*"])
def test_empty_marker_and_duplicate_files_add_no_rows(tmp_path, pattern):
    directory = tmp_path / "log"
    directory.mkdir()
    texts = ["click,user\n", "\n", "", "click,user\n0,a\n1,b\n", "user,click\n"]
    for index, text in enumerate(texts):
        write_input(directory / f"part-{index}.csv", text)
    write_input(directory / "_SUCCESS", "done")
    write_input(directory / "part-9.parquet", pa.table({"click": [0], "user": ["c"]})[:0])

    dataset = prepare_click_files(directory, f"data.train={pattern.format(log=directory)}")

    assert decode_columns(dataset)["user"] == ["a", "b"]


def test_validation_file_is_excluded_from_training_through_a_symlink(tmp_path):
    write_input(tmp_path / "a.csv", "click,user\n0,a\n1,b\n")
    write_input(tmp_path / "b.csv", "click,user\n0,c\n1,d\n")
    (tmp_path / "link").symlink_to("b.csv")

    dataset = prepare_click_files(tmp_path / "*.csv", f"data.valid={tmp_path}/link")

    assert decode_columns(dataset)["user"] == ["a", "b"]


def test_validating_on_every_training_file_is_rejected(tmp_path):
    path = write_input(tmp_path / "log.csv", "click,user\n0,c\n1,d\n")
    with pytest.raises(UserError, match=r"data\.valid holds all the files of data\.train"):
        prepare_click_files(path, f"data.valid={path}")
