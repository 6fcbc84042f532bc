"""Reading Parquet files."""

import pyarrow as pa
import pytest

from tests.prepared_data import CLICK_COLUMNS, CLICK_FEATURES, decode_columns, prepare_click_log


@pytest.mark.parametrize("overrides", [[], CLICK_FEATURES], ids=["inferred", "explicit"])
def test_typed_columns_give_the_same_values_as_csv(tmp_path, overrides):
    boolean_labels = [bool(label) for label in CLICK_COLUMNS["click"]]
    table = pa.table(CLICK_COLUMNS | {"click": boolean_labels})
    assert decode_columns(prepare_click_log(tmp_path, table, *overrides)) == CLICK_COLUMNS


def test_id_with_a_newline_is_accepted(tmp_path):
    """Only in a delimited file does such an id indicate an unclosed quote."""
    columns = {"click": [1, 0], "user": ["a\nb", "c"]}
    assert decode_columns(prepare_click_log(tmp_path, pa.table(columns))) == columns
