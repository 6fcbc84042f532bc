"""Inferring whether an integer column holds ids, amounts or times, when its name gives no hint."""

import numpy as np
import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import prepare_click_log


@pytest.mark.parametrize("seed", range(4))
def test_ids_amounts_and_times_are_distinguished_by_their_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    row_count = 20_000
    user_ids = rng.integers(500, size=row_count)
    item_ids = rng.zipf(1.3, row_count) % 3000
    incomes = rng.lognormal(10.5, 0.6, row_count)
    view_counts = rng.geometric(0.05, row_count) - 1
    logits = rng.normal(size=500)[user_ids] + rng.normal(size=3000)[item_ids]
    logits += np.log(incomes) - 10.5 + (view_counts - 20) / 30
    columns = {
        "a": user_ids,
        "b": item_ids * 7919,  # sparse ids
        "c": incomes.astype(int),
        "d": view_counts,
        "e": rng.integers(5, size=row_count),  # categories
        "f": 20240101 + rng.integers(28, size=row_count),  # dates
        "g": 1_700_000_000 + np.arange(row_count),  # Unix timestamps
        "click": rng.logistic(size=row_count) < logits,
    }

    schema = prepare_click_log(tmp_path, pa.table(columns)).summary.features

    assert [feature.column for feature in schema.ids] == ["a", "b", "e"]
    assert [feature.column for feature in schema.numbers] == ["c", "d"]


def test_items_numbered_by_popularity_are_ids(tmp_path):
    """Such ids correlate with the label, as an amount would."""
    rng = np.random.default_rng(0)
    clicked_items = rng.zipf(1.2, 6000) % 2000
    unclicked_items = rng.integers(2000, size=12_000)
    columns = {
        "click": np.arange(18_000) < len(clicked_items),
        "item": np.append(clicked_items, unclicked_items),
        "user": ["a", "b"] * 9000,
    }

    assert prepare_click_log(tmp_path, pa.table(columns)).summary.features.numbers == []


def test_ambiguous_integers_require_an_explicit_setting(tmp_path):
    integers = np.random.default_rng(0).integers(10**6, size=400)
    table = pa.table({"click": [0, 1] * 200, "user": ["a", "b"] * 200, "x": integers})

    with pytest.raises(UserError, match=r"'x' .*ids or amounts.*data\.numeric"):
        prepare_click_log(tmp_path, table)
