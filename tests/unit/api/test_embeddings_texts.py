"""The vectors that `Embeddings` computes for texts of several words."""

import numpy as np
import pandas as pd
import pytest

from shardvec import Embeddings, UserError


@pytest.fixture(scope="module")
def embeddings(word_run):
    with Embeddings(word_run) as word_embeddings:
        yield word_embeddings


def split_into_words(texts):
    return [text.split() for text in texts]


@pytest.mark.parametrize("convert_texts", [list, split_into_words, pd.Series])
def test_a_sentence_vector_is_the_mean_of_the_known_words(embeddings, convert_texts):
    texts = ["t0_é0 what t1_é0  t0_é0", "", "what", "t1_é0"]

    actual = embeddings.sentences(convert_texts(texts))

    first, second = embeddings[["t0_é0", "t1_é0"]]
    zeros = np.zeros_like(first)
    np.testing.assert_allclose(actual, [(2 * first + second) / 3, zeros, zeros, second], atol=1e-6)


def test_indexing_with_a_text_returns_its_sentence_vector(embeddings):
    first, second = embeddings[["t0_é0", "t1_é0"]]
    actual = embeddings["t0_é0 what t1_é0  t0_é0"]
    np.testing.assert_allclose(actual, (2 * first + second) / 3, atol=1e-6)


def test_indexing_with_only_unknown_words_is_an_error(embeddings):
    with pytest.raises(UserError, match="'what' is not among the keys"):
        embeddings["what else"]


def test_similarity_accepts_a_text_with_unknown_words(embeddings):
    assert embeddings.similarity("t0_é0", "t0_é1 what") > 0.8
    assert embeddings.similarity("t0_é0", "t1_é0") < 0.8


def test_a_query_is_lowercased_and_joined_into_phrases_like_the_corpus(train_model, tmp_path):
    phrase_and_words = ["New York", "new", *(f"w{index}" for index in range(20))]
    lines = np.random.default_rng(0).choice(phrase_and_words, (900, 6))
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\n".join(" ".join(line) for line in lines))
    overrides = [f"data.train={corpus}", "data.phrases=true", "data.lowercase=true", "model.dim=8"]
    run_dir = train_model("sgns", tmp_path / "run", *overrides)

    # The phrases must also survive a resume after the corpus's modification time has changed.
    corpus.touch()
    train_model("sgns", run_dir, *overrides, "train.epochs=6")

    with Embeddings(run_dir) as embeddings:
        assert {key for key in embeddings.keys if not key.startswith("w")} == {"new", "new_york"}
        np.testing.assert_allclose(embeddings.sentences(["NEW york"])[0], embeddings["new_york"])
