"""Reading JSON Lines files, whose rows may differ in their keys and value types."""

import json

import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import CLICK_COLUMNS, decode_columns, format_json_lines, prepare_click_log


def prepare_irregular_log(directory, *overrides):
    """Prepare a log whose last two rows have a scalar for a list, other casing and a new key."""
    rows = [{"click": index % 2, "tags": ["a"]} for index in range(1500)]
    rows.append({"click": 1, "tags": "b"})
    rows.append({"Click": 0, "TAGS": ["c", 7], "site": "late"})
    text = "".join(json.dumps(row) + "\n" for row in rows)
    return prepare_click_log(directory, text, *overrides, file_name="log.jsonl")


def test_integer_ids_keep_every_digit(tmp_path):
    columns = CLICK_COLUMNS | {"user_id": ["007", 7, 2**64 - 1, "Łódź", None]}
    dataset = prepare_click_log(tmp_path, format_json_lines(columns), file_name="log.jsonl")
    assert decode_columns(dataset) == CLICK_COLUMNS


@pytest.mark.parametrize(
    "overrides", [[], ["data.categorical=[tags]"], ["data.categorical=[tags,site]"]], ids=str
)
def test_late_rows_with_other_types_and_key_casing_are_read(tmp_path, overrides):
    columns = decode_columns(prepare_irregular_log(tmp_path, *overrides))
    assert columns["click"][-2:] == [1, 0]
    assert columns["tags"][-2:] == [["b"], ["c", "7"]]


@pytest.mark.parametrize("overrides", [[], ["data.categorical=[tags,site]"]], ids=str)
def test_key_that_first_appears_in_the_last_row_is_a_column(tmp_path, overrides):
    columns = decode_columns(prepare_irregular_log(tmp_path, *overrides))
    assert columns["site"][-2:] == [None, "late"]


def test_invalid_json_is_reported_with_its_line(tmp_path):
    text = format_json_lines(CLICK_COLUMNS) + '\n{"click": \n'
    with pytest.raises(UserError, match="line 7: expected one JSON object"):
        prepare_click_log(tmp_path, text, file_name="log.jsonl")
