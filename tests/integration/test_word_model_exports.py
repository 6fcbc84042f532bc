"""The exports that are specific to fastText, GloVe and tokenizers, read back with other tools."""

import json

import fasttext
import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors
from gensim.models.fasttext import load_facebook_vectors
from safetensors.torch import load_file

from shardvec import Embeddings
from shardvec.trainer.export.neighbors import find_neighbors
from shardvec.trainer.models.registry import open_vectors
from tests.support import (
    WORD_MODELS,
    export_to_path,
    read_stored_state,
    read_vectors_by_key,
    run_shardvec,
)

FASTTEXT_OVERRIDES = [overrides for kind, *overrides in WORD_MODELS if kind == "fasttext"]
# Only the first is in the vocabulary. The others have characters of two to four bytes.
QUERY_WORDS = ["t0_é0", "zażółć", "数学家", "👩‍🚀", "t3_é77"]


@pytest.fixture(scope="module", params=FASTTEXT_OVERRIDES, ids=["ns", "hs"])
def fasttext_run(request, train_model, word_model_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("fasttext")
    return train_model("fasttext", run_dir, *word_model_overrides, *request.param, "train.epochs=1")


@pytest.fixture(scope="module")
def fasttext_file(fasttext_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.bin"
    with open_vectors(fasttext_run, None) as vectors:
        export_to_path(vectors, path)
    return path


@pytest.fixture(scope="module")
def query_vectors(fasttext_run):
    with open_vectors(fasttext_run, None) as vectors:
        return [vectors.embed_query(word)[0] for word in QUERY_WORDS]


@pytest.fixture(scope="module")
def glove_run(train_model, word_model_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("glove")
    return train_model("glove", run_dir, *word_model_overrides, "train.epochs=1")


def read_glove_vectors(run_dir):
    """Return the sums of the word rows and the context rows, without their biases."""
    state = read_stored_state(run_dir)
    dim = 20  # as in `word_model_overrides`
    return (state["words/weight"] + state["contexts/weight"])[:, :dim]


def write_wordpiece_tokenizer(path, tokens):
    model = {
        "type": "WordPiece",
        "vocab": {token: token_id for token_id, token in enumerate(tokens)},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    }
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    path.write_text(json.dumps(tokenizer))


def test_an_unknown_word_is_nearest_to_words_with_its_ngrams(fasttext_run):
    with open_vectors(fasttext_run, None) as vectors:
        [(neighbor, _)] = find_neighbors(vectors, "t3_é77", count=1)
    assert neighbor.startswith("t3_")


def test_gensim_computes_the_same_vectors_from_a_fasttext_file(
    fasttext_run, fasttext_file, query_vectors
):
    gensim_vectors = load_facebook_vectors(fasttext_file)

    np.testing.assert_allclose(gensim_vectors[QUERY_WORDS], query_vectors, atol=1e-6)
    vocabulary_vectors = list(read_vectors_by_key(fasttext_run).values())
    np.testing.assert_allclose(gensim_vectors.vectors, vocabulary_vectors, atol=1e-6)


def test_fasttext_computes_the_same_vectors_from_a_fasttext_file(fasttext_file, query_vectors):
    model = fasttext.load_model(str(fasttext_file))
    np.testing.assert_allclose([model[word] for word in QUERY_WORDS], query_vectors, atol=1e-6)


def test_glove_exports_the_sum_of_the_word_and_context_rows(glove_run, tmp_path):
    with open_vectors(glove_run, None) as vectors:
        export_to_path(vectors, tmp_path / "vectors.txt", "glove")

    gensim_vectors = KeyedVectors.load_word2vec_format(tmp_path / "vectors.txt", no_header=True)
    assert np.array_equal(gensim_vectors.vectors, read_glove_vectors(glove_run))


def test_a_warm_start_from_glove_uses_the_same_sum(
    glove_run, train_model, word_model_overrides, tmp_path
):
    warm_start = [f"warm_start.source={glove_run}", "warm_start.freeze=words"]
    train_model(
        "cbow", tmp_path, *word_model_overrides, *warm_start, "model.loss=hs", "train.epochs=1"
    )

    word_rows = read_stored_state(tmp_path)["words/weight"]
    assert np.array_equal(word_rows, read_glove_vectors(glove_run))


def test_an_export_by_token_id_loads_into_an_embedding_layer(train_model, tmp_path):
    trained_tokens = ["##ing", "play", "work"]
    tokenizer = tmp_path / "tokenizer.json"
    write_wordpiece_tokenizer(tokenizer, ["unused", "[UNK]", *trained_tokens])
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("work working playing work\n" * 9)
    overrides = [f"data.train={corpus}", f"data.tokenizer={tokenizer}", "model.dim=4"]
    run_dir = train_model("sgns", tmp_path / "run", *overrides)

    result = run_shardvec("export", run_dir, tmp_path / "layer.safetensors", "--token-ids")

    assert json.loads(result.stdout) == {"padding_idx": 5, "unknown_idx": 1}
    layer = torch.nn.Embedding(6, 4, padding_idx=5)
    layer.load_state_dict(load_file(tmp_path / "layer.safetensors"))

    # The two tokens that did not occur get the mean vector, and a padding row is appended.
    with Embeddings(run_dir) as embeddings:
        trained_rows = embeddings[trained_tokens]
    mean_row = trained_rows.mean(0)
    expected = [mean_row, mean_row, *trained_rows, np.zeros(4)]
    np.testing.assert_allclose(layer.weight.detach(), expected, atol=1e-7)
