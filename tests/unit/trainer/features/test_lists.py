"""Parsing list features, with or without weights."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.layout import Addressing
from shardvec.trainer.data.batches import BatchReader
from shardvec.trainer.features.lists import split_cells
from tests.prepared_data import decode_columns, format_json_lines, prepare_click_log

LIST_COLUMNS = {"click": [1, 0, 1], "tags": [["a", "b", "a"], [], ["c"]]}
# By file name: `LIST_COLUMNS` in that format, and the overrides that the file requires.
LIST_FILES = {
    "log.csv": ('click,tags\n1,"a|b| a"\n0,\n1,c|\n', ["data.features.tags.separator=|"]),
    "log.jsonl": (format_json_lines(LIST_COLUMNS), []),
    "log.parquet": (pa.table(LIST_COLUMNS | {"tags": [["a", "b", "a"], None, ["c", None]]}), []),
}
STRIPPED_TEXTS = st.text("ab ,'\"\\[]é\n", min_size=1).filter(lambda text: text == text.strip())


@pytest.mark.parametrize("file_name", LIST_FILES)
def test_every_format_gives_the_same_lists(tmp_path, file_name):
    contents, overrides = LIST_FILES[file_name]
    dataset = prepare_click_log(tmp_path, contents, *overrides, file_name=file_name)
    assert decode_columns(dataset) == LIST_COLUMNS


@given(st.lists(STRIPPED_TEXTS, max_size=4))
def test_list_literals_of_python_json_and_numpy_are_parsed(items):
    cells = pa.array([repr(items), json.dumps(items), str(np.array(items, object))])
    assert split_cells(cells, "|").to_pylist() == [items] * 3


@pytest.mark.parametrize(
    ("text", "weight_option"),
    [
        ("click,tags\n1,z:9 a:2 b:0.5\n0,\n1,c\n", "weight_separator: ':'"),
        ("click,tags,w\n1,z a b,9 2 0.5\n0,,\n1,c,1\n", "weights: w"),
    ],
    ids=["inline weights", "weight column"],
)
def test_max_length_retains_the_last_items_and_their_weights(tmp_path, text, weight_option):
    override = f"data.features.tags={{separator: ' ', max_length: 2, {weight_option}}}"
    dataset = prepare_click_log(tmp_path, text, override)
    assert decode_columns(dataset)["tags"] == [["a", "b"], [], ["c"]]

    arrays = dataset.map_split_arrays("train")
    reader = BatchReader(dataset.summary.features, arrays, {"tags": Addressing()})
    batch = reader.read_batch(np.array([2, 1, 0]))
    assert batch.offsets.tolist() == [0, 1, 1, 3]
    assert batch.weights.tolist() == [1, 2, 0.5]
    assert batch.scales.tolist() == [[1], [1], [0.5]]
