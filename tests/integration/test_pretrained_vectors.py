"""Warm starts from word2vec and fastText files."""

import logging
import struct

import numpy as np
import pytest

from shardvec import UserError
from shardvec.trainer.models.registry import open_vectors
from tests.support import export_to_path, read_vectors_by_key, write_topics

DIM = 4
CORPUS = "the cat sat on the mat\n" * 40
VECTORS = {b"the": [1, 2, 3, 4], b"cat": [0.5, -1, 0, 2], b"zebra": [-3, 1, 1, 0.25]}


def encode_word2vec_text(vectors):
    """Keys are bytes, so that they can be invalid UTF-8."""
    lines = [b"%d %d\n" % (len(vectors), DIM)]
    for key, vector in vectors.items():
        values = " ".join(str(value) for value in vector)
        lines.append(key + b" " + values.encode() + b" \n")
    return b"".join(lines)


def encode_word2vec_binary(vectors):
    records = [b"%d %d\n" % (len(vectors), DIM)]
    for key, vector in vectors.items():
        records.append(key + b" " + struct.pack(f"<{DIM}f", *vector) + b"\n")
    return b"".join(records)


@pytest.fixture
def corpus_path(tmp_path):
    path = tmp_path / "corpus"
    path.write_text(CORPUS)
    return path


@pytest.fixture
def train_from_vectors(train_model, corpus_path, tmp_path):
    """A function that trains on `corpus_path`, starting from a vector file with given contents."""

    def train_from_contents(kind, contents, *overrides):
        source_path = tmp_path / "vectors.w2v"  # the suffix does not identify the format
        source_path.write_bytes(contents)
        source_overrides = [f"warm_start.source={source_path}", f"model.dim={DIM}"]
        return train_model(
            kind, tmp_path / "run", f"data.train={corpus_path}", *source_overrides, *overrides
        )

    return train_from_contents


@pytest.mark.any_device
@pytest.mark.parametrize("kind", ["sgns", "fasttext", "glove"])
def test_word_model_starts_with_the_vectors_of_the_file(train_from_vectors, kind):
    run_dir = train_from_vectors(kind, encode_word2vec_text(VECTORS), "train.lr=1e-12")

    actual = read_vectors_by_key(run_dir)
    for key, expected in VECTORS.items():
        np.testing.assert_allclose(actual[key.decode()], expected, atol=1e-5)


@pytest.mark.any_device
def test_fasttext_stays_close_to_pretrained_vectors_whose_words_share_ngrams(
    train_model, sgns_overrides, word_run, tmp_path
):
    source_path = tmp_path / "vectors.vec"
    with open_vectors(word_run, None) as vectors:
        export_to_path(vectors, source_path)
    corpus_path = write_topics(tmp_path / "corpus", lines=400)
    overrides = [f"data.train={corpus_path}", "train.epochs=5", f"warm_start.source={source_path}"]

    run_dir = train_model("fasttext", tmp_path / "run", *sgns_overrides, *overrides)

    after = read_vectors_by_key(run_dir)
    relative_changes = [
        np.linalg.norm(after[word] - before) / np.linalg.norm(before)
        for word, before in read_vectors_by_key(word_run).items()
    ]
    assert 0 < np.mean(relative_changes) < 0.15  # 0.27 if the `contexts` table starts at zero


@pytest.mark.parametrize("encode_vectors", [encode_word2vec_text, encode_word2vec_binary])
@pytest.mark.parametrize("invalid_key", [b"\xd0\xb4\xd0", b"\t"], ids=["truncated-utf8", "tab"])
def test_invalid_key_is_skipped_with_a_warning(
    train_from_vectors, caplog, encode_vectors, invalid_key
):
    vectors = {b"the": [0] * DIM, invalid_key: [1] * DIM, b"zebra": VECTORS[b"zebra"]}
    with caplog.at_level(logging.WARNING, "shardvec"):
        run_dir = train_from_vectors("fasttext", encode_vectors(vectors), "data.sample=0")

    np.testing.assert_allclose(read_vectors_by_key(run_dir)["zebra"], vectors[b"zebra"], atol=1e-6)
    assert "Skipped 1 key(s)" in caplog.text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        pytest.param("1 3\na 1 2 3\n", "vectors of 3 values", id="wrong-dimension"),
        pytest.param("2 20\na" + " 1" * 20, "header says 2", id="missing-vector"),
        pytest.param("1 20\na 1 2", "vector 1", id="truncated-vector"),
    ],
)
def test_invalid_word2vec_file_is_rejected(
    train_model, sgns_overrides, tmp_path, contents, message
):
    source_path = tmp_path / "vectors.txt"
    source_path.write_text(contents)
    with pytest.raises(UserError, match=message):
        train_model("sgns", tmp_path / "run", *sgns_overrides, f"warm_start.source={source_path}")


def test_keys_with_non_breaking_spaces_are_exported(train_from_vectors, tmp_path):
    from gensim.models import KeyedVectors  # not installed on every GPU host

    contents = encode_word2vec_text({"\xa0".encode(): [1] * DIM, "10\xa0km".encode(): [2] * DIM})
    run_dir = train_from_vectors("sgns", contents)
    with open_vectors(run_dir, None) as vectors:
        export_to_path(vectors, tmp_path / "exported.bin")

    exported = KeyedVectors.load_word2vec_format(tmp_path / "exported.bin", binary=True)
    assert exported["10\xa0km"][0] == 2


def test_model_file_of_the_fasttext_library_is_a_valid_source(
    train_from_vectors, corpus_path, tmp_path
):
    import fasttext  # not installed on every GPU host

    # With fewer than 11 threads, fastText leaves part of its matrix uninitialized.
    model = fasttext.train_unsupervised(str(corpus_path), dim=DIM, bucket=50, thread=12, verbose=0)
    model_path = tmp_path / "model.bin"
    model.save_model(str(model_path))

    run_dir = train_from_vectors("sgns", model_path.read_bytes(), "train.lr=1e-12")
    np.testing.assert_allclose(read_vectors_by_key(run_dir)["cat"], model["cat"], atol=1e-6)


def test_cased_vectors_initialize_a_lowercase_classifier(train_from_vectors, corpus_path, caplog):
    corpus_path.write_text("__label__a Good Fine\n__label__b Bad bad\n" * 20)
    contents = encode_word2vec_text({b"Good": [1] * DIM, b"Bad": [2] * DIM, b"bad": [3] * DIM})
    no_learning = ["train.lr=1e-12", "train.dense_lr=1e-12", "train.epochs=1"]
    with caplog.at_level(logging.INFO, "shardvec"):
        run_dir = train_from_vectors("classifier", contents, *no_learning)

    vectors = read_vectors_by_key(run_dir)
    assert vectors.keys() == {"good", "bad", "fine"}
    assert vectors["good"][0] == 1
    assert vectors["bad"][0] == 3  # the exact match takes precedence over `Bad`
    assert "The source has 75.0% of the data's words" in caplog.text
