"""`Scorer.score` gives the same scores for every form of request, and rejects invalid ones."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec import Scorer, UserError
from shardvec.trainer.features.key_lookup import join_keys
from shardvec.trainer.features.key_normalization import KeyNormalizer
from shardvec.trainer.features.values import build_arrow_table
from tests.support import export_for_serving

TRAINED_KEYS = ["a", "7", "7.5", "true", "São Paulo", "2026-01-02", "x y", "-3", "1e5"]
# Values that normalize to one of `TRAINED_KEYS`.
KEY_VARIANTS = [
    7,
    7.0,
    "7.0",
    " a",
    b"a",
    "7.50",
    "75e-1",
    np.float32(7.5),
    np.int64(-3),
    True,
    "TRUE",
    "Sa\u0303o Paulo",
    "2026-01-02T00:00:00",
]
MISSING_VALUES = [None, "", "nan", float("nan")]
UNKNOWN_KEYS = ["new", "n\0", "None", "a,b"]

ID_VALUES = st.sampled_from(TRAINED_KEYS + KEY_VARIANTS + MISSING_VALUES + UNKNOWN_KEYS)
# The characters can form numbers, booleans and missing-value markers.
RANDOM_KEYS = st.text("aeE0179-+._ TrueNan", min_size=1, max_size=5)
NUMBER_VALUES = st.sampled_from(
    [0, 3, 2.5, -1e9, None, float("nan"), "4.5", "", np.float32(8), np.int64(2)]
)
ROWS = st.fixed_dictionaries(
    {
        "user": ID_VALUES,
        "item": ID_VALUES,
        "hashed": ID_VALUES,
        "price": NUMBER_VALUES,
        "age": NUMBER_VALUES,
        "past": st.lists(ID_VALUES, max_size=5),
        "tags": st.sampled_from(["a|7", "7.0| a", "", None, "a||new", "['a', '7']"]),
        "title": st.text("aA 7é.,\u0301\n\x1c\xa0İ", max_size=9),
    }
)
ROW_WITHOUT_USER = {
    "item": "a",
    "hashed": 1,
    "price": 1,
    "age": 2,
    "past": ["7"],
    "tags": "a",
    "title": "a",
}
VALID_ROW = ROW_WITHOUT_USER | {"user": "a"}


@pytest.fixture(scope="module")
def ranker(train_model, tmp_path_factory):
    """A served click model with single, hashed, list, text, bucketed and dense features."""
    directory = tmp_path_factory.mktemp("ranker")
    rng = np.random.default_rng(0)
    row_count = 900
    rows = pd.DataFrame(
        {
            "user": rng.choice(TRAINED_KEYS, row_count),
            "item": rng.choice(TRAINED_KEYS, row_count),
            "hashed": rng.choice(TRAINED_KEYS, row_count),
            "click": np.arange(row_count) % 2,
            "price": rng.random(row_count) * 9,
            "age": rng.random(row_count) * 9,
            "past": rng.choice(TRAINED_KEYS, (row_count, 3)).tolist(),
            "tags": "a|7",
            "title": "a é, 7 aa.",
        }
    )
    rows.to_parquet(directory / "log.parquet")

    overrides = [
        f"data.train={directory}/log.parquet",
        "data.label=click",
        "data.text=title",
        "data.lowercase=true",
        "data.categorical=[user,item]",
        "data.numeric=price",
        "data.features.hashed={mapping: hash, size: 99}",
        "data.features.age={transform: log}",
        "data.features.tags={separator: '|'}",
        "data.features.past={table: item, max_length: 4}",
        "model.history=past",
        "model.history_length=3",
        "model.candidate=item",
        "model.init_range=1",
    ]
    run_dir = train_model("din", directory / "run", *overrides)
    return Scorer(export_for_serving(run_dir, directory / "served"))


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_python_values_score_as_arrow_columns_do(ranker, rows):
    expected = pytest.approx(ranker.score(build_arrow_table(rows, rows[0])), abs=1e-6)
    columns = {name: [row[name] for row in rows] for name in rows[0]}

    assert ranker.score(rows) == expected
    assert ranker.score(columns) == expected
    assert ranker.score(pd.DataFrame(rows, dtype=object)) == expected


@given(
    ROWS,
    st.lists(ROWS, min_size=1, max_size=3),
    st.sets(st.sampled_from(["user", "past", "price", "age", "title"])),
)
def test_context_scores_as_its_values_in_every_row(ranker, context_row, rows, context_names):
    context = {name: context_row[name] for name in sorted(context_names)}
    candidates = [{name: row[name] for name in row if name not in context} for row in rows]

    expected = ranker.score([row | context for row in rows])
    assert ranker.score(candidates, context) == pytest.approx(expected, abs=1e-6)


@given(st.lists(RANDOM_KEYS | st.sampled_from(["True", "nan", "1e-5"]), min_size=1))
def test_normalization_leaves_canonical_values_unchanged(values):
    """The fast path for requests skips the normalization of canonical values."""
    normalizer = KeyNormalizer.from_settings()
    if normalizer.are_canonical(join_keys(values)):
        keys, codes = normalizer.encode_keys(pa.array(values))
        assert keys.take(codes).to_pylist() == values


def test_concurrent_requests_score_as_sequential_ones(ranker):
    requests = [
        [ROW_WITHOUT_USER | {"user": user, "price": price} for price in range(40)]
        for user in TRAINED_KEYS * 20
    ]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(ranker.score, requests))
    np.testing.assert_array_equal(actual, [ranker.score(request) for request in requests])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROW_WITHOUT_USER], "no column 'user'"),
        ([VALID_ROW, VALID_ROW | {"price": "cheap"}], "Row 1, column 'price'"),
        ([VALID_ROW] * 9000 + [VALID_ROW | {"price": "cheap"}], "Row 9000, column 'price'"),
        ([VALID_ROW | {"age": float("inf")}], "too large"),
        (VALID_ROW, "Put a single row in a list"),
    ],
)
def test_invalid_request_is_rejected(ranker, rows, message):
    with pytest.raises(UserError, match=message):
        ranker.score(rows)


def test_empty_request_has_no_scores(ranker):
    assert ranker.score([]).shape == (0,)
