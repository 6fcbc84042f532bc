"""Parsing cells as numbers, labels and ids, with errors that give the location of a bad value."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.errors import UserError
from shardvec.trainer.features.values import infer_decimal_mark, read_numbers
from tests.prepared_data import CLICK_COLUMNS, CLICK_CSV, CLICK_FEATURES, prepare_click_log

# Each entry has a file's contents and a pattern of the error message.
INVALID_VALUES = {
    "text as a number": (
        CLICK_CSV + "\n\n1,a,cheap\n",
        r"log\.csv, line 9, column 'price': 'cheap' is not a number",
    ),
    "infinite number": (CLICK_CSV + "1,a,inf\n", "'inf' is too large"),
    "ambiguous comma": (
        'click,user_id,price\n1,a,"1,234"\n0,b,2\n',
        r"two ways; set data\.decimal",
    ),
    "ambiguous period": ("click;user_id;price\n1;a;1.234\n0;b;2\n", r"two ways; set data\.decimal"),
    "label out of range": (
        "Title\n" + CLICK_CSV + "2,a,1\n",
        "line 8, column 'click': '2' is not a label",
    ),
    "missing label": (CLICK_CSV + ",a,1\n", "line 7, column 'click': an empty cell is not a label"),
    "labels 0 and -1": (CLICK_CSV + "-1,a,1\n", "-1 is ambiguous"),
    "one class": (CLICK_CSV.replace("\n1,", "\n0,"), "need both clicks and non-clicks"),
    "imprecise float id": (
        pa.table(CLICK_COLUMNS | {"user_id": [2.0**60] * 5}),
        "row 1, column 'user_id'.*lost digits",
    ),
}


@given(value=st.floats(-1e9, 1e9), grouping_and_decimal=st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_are_parsed_with_any_grouping_and_decimal_mark(value, grouping_and_decimal):
    text = f"{value:,.2f}".translate(str.maketrans(",.", grouping_and_decimal))
    column = pa.array([text])
    assert read_numbers(column, infer_decimal_mark([column]))[0] == round(value, 2)


@pytest.mark.parametrize("case", INVALID_VALUES)
def test_invalid_value_is_rejected_with_the_cause(tmp_path, case):
    contents, message = INVALID_VALUES[case]
    with pytest.raises(UserError, match=message):
        prepare_click_log(tmp_path, contents, *CLICK_FEATURES)
