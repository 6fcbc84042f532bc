"""Mapping keys to ids with a vocabulary, a hash or the identity."""

import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import (
    CLICK_CSV,
    UNKNOWN_KEY,
    decode_columns,
    prepare_click_log,
    write_input,
)

LOG_CSV = "click,a,b,n,h\n1,x,y,0,x\n0,y,z,9,x\n0,y,,,y\n"
FEATURES_OVERRIDE = (
    "data.features={a: {table: t}, b: {table: t, min_count: 2}, "
    "n: {mapping: identity, size: 10}, h: {mapping: hash, size: 1000}}"
)


@pytest.fixture(scope="module")
def ids_by_column(tmp_path_factory):
    """The prepared ids of `LOG_CSV`. In a table of n keys, id n is unknown and n + 1 is missing."""
    dataset = prepare_click_log(tmp_path_factory.mktemp("id_maps"), LOG_CSV, FEATURES_OVERRIDE)
    arrays = dataset.map_split_arrays("train")
    columns = ["a", "b", "n", "h"]
    return {column: arrays[f"id{index}"].tolist() for index, column in enumerate(columns)}


def test_columns_of_a_shared_table_have_one_vocabulary(ids_by_column):
    assert ids_by_column["a"] == [1, 0, 0]
    assert ids_by_column["b"] == [0, 1, 2]


def test_identity_mapping_uses_each_value_as_its_id(ids_by_column):
    assert ids_by_column["n"] == [0, 9, 11]


def test_hash_mapping_gives_equal_keys_the_same_id(ids_by_column):
    first_x_id, second_x_id, y_id = ids_by_column["h"]
    assert first_x_id == second_x_id
    assert first_x_id != y_id


@pytest.mark.parametrize("value", ["10", "-1", "07", "x"])
def test_identity_mapping_rejects_a_value_that_is_not_a_row_index(tmp_path, value):
    with pytest.raises(UserError, match=f"line 3, column 'n': '{value}' is not a row number"):
        prepare_click_log(tmp_path, LOG_CSV.replace("9", value), FEATURES_OVERRIDE)


@pytest.mark.parametrize("id_type", [pa.int64(), pa.uint8(), pa.float64(), pa.string()], ids=str)
def test_validation_ids_of_any_type_are_looked_up_in_the_training_vocabulary(tmp_path, id_type):
    table = pa.table({"click": [1, 0, 0], "user_id": pa.array([7, 8, None]).cast(id_type)})
    validation_path = write_input(tmp_path / "valid.parquet", table)

    dataset = prepare_click_log(
        tmp_path, CLICK_CSV, f"data.valid={validation_path}", "data.categorical=user_id"
    )

    assert decode_columns(dataset, "valid")["user_id"] == ["7", UNKNOWN_KEY, None]
