"""Exports of exact vectors, read back with the tools that they are meant for."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gensim.models import KeyedVectors

from shardvec.sharding.errors import UserError
from shardvec.trainer import arrays
from shardvec.trainer.export.matrix import InMemoryMatrix
from shardvec.trainer.models.registry import open_vectors
from tests.support import export_to_path, read_vectors_by_key


@pytest.fixture
def vectors(word_run, monkeypatch):
    """The vectors of `word_run`, which are read in several blocks."""
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 10_000)
    with open_vectors(word_run, None) as word_vectors:
        yield word_vectors


@pytest.fixture(scope="module")
def vectors_by_key(word_run):
    return read_vectors_by_key(word_run)


def export_to_gensim(vectors, path):
    export_to_path(vectors, path)
    return KeyedVectors.load_word2vec_format(path, binary=path.suffix == ".bin")


@pytest.mark.parametrize("file_name", ["vectors.txt", "vectors.bin", "vectors.vec.gz"])
def test_gensim_loads_a_word2vec_file(vectors, vectors_by_key, tmp_path, file_name):
    gensim_vectors = export_to_gensim(vectors, tmp_path / file_name)

    assert gensim_vectors.index_to_key == list(vectors_by_key)
    assert np.array_equal(gensim_vectors.vectors, list(vectors_by_key.values()))


def test_an_npy_export_has_its_keys_in_a_json_file(vectors, vectors_by_key, tmp_path):
    export_to_path(vectors, tmp_path / "vectors.npy", "npy")

    assert json.loads((tmp_path / "vectors.keys.json").read_text()) == list(vectors_by_key)
    assert np.array_equal(np.load(tmp_path / "vectors.npy"), list(vectors_by_key.values()))


def test_a_parquet_export_has_a_key_column_and_a_vector_column(vectors, vectors_by_key, tmp_path):
    export_to_path(vectors, tmp_path / "vectors.parquet", "parquet")

    assert pq.read_table(tmp_path / "vectors.parquet").to_pydict() == {
        "key": list(vectors_by_key),
        "vector": [vector.tolist() for vector in vectors_by_key.values()],
    }


def test_a_projector_export_has_a_line_for_each_key(tmp_path):
    rows = np.random.default_rng(0).normal(size=(600, 64)).astype(np.float32)
    keys = [f"key {index}" for index in range(len(rows))]

    metrics = export_to_path(InMemoryMatrix(pa.array(keys), rows), tmp_path, "projector")

    assert metrics == {}
    assert (tmp_path / "keys.tsv").read_text().splitlines() == keys
    assert np.array_equal(np.loadtxt(tmp_path / "vectors.tsv", np.float32, delimiter="\t"), rows)


def test_a_projector_export_rejects_a_key_with_a_tab(tmp_path):
    matrix = InMemoryMatrix(pa.array(["a\tb"]), np.ones((1, 64), np.float32))
    with pytest.raises(UserError, match="cannot hold"):
        export_to_path(matrix, tmp_path, "projector")


def test_a_word2vec_export_rejects_a_key_with_a_space_and_writes_nothing(train_model, tmp_path):
    click_log = tmp_path / "clicks.csv"
    click_log.write_text("y,city\n" + "1,New York\n0,Oslo\n" * 5)
    run_dir = train_model("dcnv2", tmp_path / "run", f"data.train={click_log}", "data.label=y")
    output = tmp_path / "vectors.txt"
    output.write_text("previous content")

    with open_vectors(run_dir, None) as cities, pytest.raises(UserError, match="New York"):
        export_to_path(cities, output, "word2vec")

    assert output.read_text() == "previous content"
    assert not list(tmp_path.glob(".*")), "a temporary file remains"
