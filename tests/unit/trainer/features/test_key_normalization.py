"""The representations that different tools write for one id are normalized to one key."""

import json

import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from shardvec.trainer.features.key_normalization import KeyNormalizer
from shardvec.trainer.features.schema import Schema
from tests.prepared_data import prepare_click_log


def normalize_keys(values):
    keys, codes = KeyNormalizer.from_settings().encode_keys(pa.array(values))
    return keys.take(codes).to_pylist()


@pytest.mark.parametrize(
    ("key", "variants"),
    [
        ("7", ["7", "7.0", "7.00", " 7 ", "7e+00", "0.7E1"]),
        ("true", ["True", "TRUE", "true"]),
        ("2024-01-31", ["2024-01-31T00:00:00Z", "2024-01-31 00:00:00.000000"]),
        ("é", ["e\u0301"]),
    ],
)
def test_variants_of_an_id_have_one_key(key, variants):
    assert normalize_keys(variants) == [key] * len(variants)


@pytest.mark.parametrize("key", ["007", "007.0", "1e10", "1.10", "Nan", "9007199254740993"])
def test_id_that_only_resembles_a_variant_is_unchanged(key):
    assert normalize_keys([key]) == [key]


@pytest.mark.parametrize("value", ["9007199254740994.0", "1.2345678901234567e+18", "1.23457E+11"])
def test_id_that_has_lost_digits_is_rejected(tmp_path, value):
    with pytest.raises(UserError, match=r"line 3, column 'user'.*lost digits"):
        prepare_click_log(tmp_path, f"click,user\n0,1\n1,{value}\n", "data.categorical=user")


@pytest.mark.parametrize(("version", "expected"), [(1, False), (2, True)])
def test_stored_version_is_migrated_to_flags_that_are_not_stored(version, expected):
    stored = {"tokenizer": None, "casing": "kept", "version": version, "has_phrases": False}
    schema = Schema.model_validate({"ids": [], "tables": {}, "spelling": stored})

    assert schema.hides_some_users == expected
    assert schema.allows_partitioned_shuffle == expected
    assert schema.normalizer.canonicalizes_ids == expected
    assert schema.normalizer.normalizes_unicode == expected
    assert schema.normalizer.uses_unicode_word_boundaries == expected
    assert schema.normalizer.reads_bracketed_lists == expected

    serialized = json.loads(schema.model_dump_json())
    assert serialized["spelling"] == stored
    assert not serialized.keys() & {"hides_some_users", "allows_partitioned_shuffle"}
