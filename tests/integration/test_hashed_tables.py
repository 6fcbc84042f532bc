"""Reading the vectors of a hashed table, which has buckets instead of a vocabulary."""

import numpy as np
import pyarrow as pa
import pytest

from shardvec import Embeddings
from shardvec.trainer.features.id_maps import HashedIdMap
from shardvec.trainer.models.registry import open_vectors
from tests.support import export_to_path

BUCKET_COUNT = 97


@pytest.fixture(scope="module")
def hashed_run(train_model, click_overrides, tmp_path_factory):
    override = f"data.features.item={{mapping: hash, size: {BUCKET_COUNT}}}"
    return train_model("dcnv2", tmp_path_factory.mktemp("hashed"), *click_overrides, override)


def test_hashed_table_is_indexed_by_raw_value(hashed_run):
    bucket = int(HashedIdMap(BUCKET_COUNT).lookup_ids(pa.array(["7"]))[0])
    assert bucket != 7

    with Embeddings(hashed_run, "item") as items:
        assert items.index[7] == items.index[7.0] == bucket
        assert 12345 in items
        np.testing.assert_array_equal(items[7], items.to_numpy()[bucket])
        assert items.neighbors(7) == items.neighbors(f"hash:{bucket}")
        assert items.neighbors(7) != items.neighbors("hash:7")


def test_exported_hashed_table_lists_only_its_buckets(hashed_run, tmp_path):
    with open_vectors(hashed_run, "item") as vectors:
        export_to_path(vectors, tmp_path / "items.npy")

    items = Embeddings(tmp_path / "items.npy")
    assert items.keys[:2] == ["hash:0", "hash:1"]
    assert 7 not in items
