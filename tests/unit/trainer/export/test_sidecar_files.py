"""Exports whose names differ only in their suffix share a keys file, which neither may change."""

import numpy as np
import pyarrow as pa
import pytest

from shardvec.sharding.errors import UserError
from shardvec.trainer.export.matrix import InMemoryMatrix
from tests.support import export_to_path

KEYS = ["a", "b"]
KEYS_JSON = '["a", "b"]\n'
OTHER_KEYS = ["c", "d"]


def export_vectors_with_keys(path, keys):
    matrix = InMemoryMatrix(pa.array(keys), np.eye(len(keys), dtype=np.float32))
    export_to_path(matrix, path)


def test_repeated_export_replaces_its_keys_file(tmp_path):
    export_vectors_with_keys(tmp_path / "a.npy", OTHER_KEYS)
    export_vectors_with_keys(tmp_path / "a.npy", KEYS)
    assert (tmp_path / "a.keys.json").read_text() == KEYS_JSON


def test_new_export_cannot_replace_the_keys_of_another(tmp_path):
    export_vectors_with_keys(tmp_path / "a.npy", KEYS)

    with pytest.raises(UserError, match="belongs to another export"):
        export_vectors_with_keys(tmp_path / "a.faiss", OTHER_KEYS)
    assert (tmp_path / "a.keys.json").read_text() == KEYS_JSON


def test_repeated_export_cannot_replace_keys_that_another_export_shares(tmp_path):
    export_vectors_with_keys(tmp_path / "a.npy", KEYS)
    export_vectors_with_keys(tmp_path / "a.faiss", KEYS)

    with pytest.raises(UserError, match="belongs to another export"):
        export_vectors_with_keys(tmp_path / "a.npy", OTHER_KEYS)
    assert (tmp_path / "a.keys.json").read_text() == KEYS_JSON
