"""Nearest neighbors and analogies, compared with gensim's results on an export."""

import pytest
from gensim.models import KeyedVectors

from shardvec.sharding.errors import UserError
from shardvec.trainer import arrays
from shardvec.trainer.export.neighbors import find_neighbors, solve_analogy
from shardvec.trainer.models.registry import open_vectors
from tests.support import export_to_path


@pytest.fixture
def vectors(word_run, monkeypatch):
    """The vectors of `word_run`, which are searched in several blocks."""
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 10_000)
    with open_vectors(word_run, None) as word_vectors:
        yield word_vectors


@pytest.fixture
def gensim_vectors(vectors, tmp_path):
    export_to_path(vectors, tmp_path / "vectors.bin")
    return KeyedVectors.load_word2vec_format(tmp_path / "vectors.bin", binary=True)


def test_neighbors_match_gensim(vectors, gensim_vectors):
    actual = dict(find_neighbors(vectors, "t3_é1", count=15))

    expected = dict(gensim_vectors.most_similar("t3_é1", topn=15))
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected, abs=1e-6)


def test_analogies_match_gensim(vectors, gensim_vectors):
    actual = solve_analogy(vectors, "t1_é0", "t1_é1", "t2_é0", count=5)

    expected = gensim_vectors.most_similar(positive=["t1_é1", "t2_é0"], negative=["t1_é0"], topn=5)
    assert dict(actual) == pytest.approx(dict(expected), abs=1e-5)


def test_the_error_for_an_unknown_key_suggests_a_similar_key(vectors):
    with pytest.raises(UserError, match="Did you mean 't13_é1'"):
        find_neighbors(vectors, "t13_é1x", count=5)
