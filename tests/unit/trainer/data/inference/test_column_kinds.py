"""Inferring whether a column holds ids, lists or numbers."""

import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import prepare_click_log


def test_ids_lists_and_numbers_are_distinguished(tmp_path):
    lines = ["click,userId,item,tags,duration_ms,ratio,date\n"]
    for index in range(9):
        tags = f'"{index % 3},{index % 4}"'
        lines.append(f"{index % 2},{index},{index},{tags},{index},{index / 7},2024010{index}\n")

    schema = prepare_click_log(tmp_path, "".join(lines)).summary.features

    is_list_by_column = {feature.column: feature.is_list for feature in schema.ids}
    assert is_list_by_column == {"userid": False, "item": False, "tags": True}
    assert [feature.column for feature in schema.numbers] == ["duration_ms", "ratio"]


@pytest.mark.parametrize(("first_price", "template"), [("#DIV/0!", "{}.5"), ("$0.5", "${}.5")])
def test_malformed_numbers_are_not_inferred_to_be_ids(tmp_path, first_price, template):
    text = f"click,user,price\n1,a,{first_price}\n"
    text += "".join(f"0,b,{template.format(index)}\n" for index in range(9))

    with pytest.raises(UserError, match=r"line 2, column 'price': .* is not a number"):
        prepare_click_log(tmp_path, text)


def test_lists_of_fractions_require_an_explicit_setting(tmp_path):
    float_lists = []
    for index in range(400):
        values = [index / 7] if index % 2 else [0.25, index / 7]
        float_lists.append(values * (index % 5))
    table = pa.table({"click": [0, 1] * 200, "user": ["a", "b"] * 200, "x": float_lists})

    with pytest.raises(UserError, match=r"'x' .*lists of fractions.*data\.ignore"):
        prepare_click_log(tmp_path, table)
