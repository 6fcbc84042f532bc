"""`shardvec.Embeddings` gives the same answers for a run and for each of its exports."""

import numpy as np
import pytest
import torch

import shardvec
from shardvec.trainer.models.registry import open_vectors
from tests.support import export_to_path, read_vectors_by_key

KEY = "t2_é1"


@pytest.fixture(scope="module")
def expected_vectors(word_run):
    return read_vectors_by_key(word_run)


@pytest.fixture(scope="module", params=["run", "npy", "parquet", "bin", "txt.gz"])
def embeddings(request, word_run, tmp_path_factory):
    path = word_run
    if request.param != "run":
        path = tmp_path_factory.mktemp("export") / f"vectors.{request.param}"
        with open_vectors(word_run, None) as vectors:
            export_to_path(vectors, path)
    with shardvec.Embeddings(path) as embeddings:
        yield embeddings


def test_keys_and_shape_match_the_run(embeddings, expected_vectors):
    assert embeddings.keys == list(expected_vectors)
    assert len(embeddings) == 300
    assert embeddings.dim == 20


def test_matrix_matches_the_run(embeddings, expected_vectors):
    assert np.array_equal(embeddings.to_numpy(), list(expected_vectors.values()))


def test_indexing_takes_a_key_or_a_list_of_keys(embeddings, expected_vectors):
    assert np.array_equal(embeddings[[KEY, "t0_é0"]], [expected_vectors[KEY], embeddings["t0_é0"]])


def test_membership_is_true_only_for_known_keys(embeddings):
    assert KEY in embeddings
    assert "nothing" not in embeddings


def test_row_of_the_torch_layer_is_nearest_to_its_key(embeddings):
    row = embeddings.to_torch()(torch.tensor(embeddings.index[KEY]))

    assert embeddings.neighbors(row.numpy(), 1) == [(KEY, pytest.approx(1))]


def test_neighbors_match_gensim(embeddings):
    expected = dict(embeddings.to_gensim().most_similar(KEY))

    assert dict(embeddings.neighbors(KEY)) == pytest.approx(expected, abs=1e-6)


def test_unknown_key_gets_a_suggestion(embeddings):
    with pytest.raises(shardvec.UserError, match=f"Did you mean '{KEY}'"):
        embeddings[f"{KEY}?"]
