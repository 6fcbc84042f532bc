"""Finding phrases in a corpus, and joining their words into one key."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.features.key_files import read_keys, write_keys
from shardvec.trainer.features.phrases import PHRASES_FILE, join_phrases
from shardvec.trainer.models.registry import load_model
from tests.word_support import SHORT_TEXTS, write_corpus


def join_greedily(words, phrases):
    keys = []
    start = 0
    while start < len(words):
        is_phrase = " ".join(words[start : start + 2]) in phrases
        length = 2 if is_phrase else 1
        keys.append("_".join(words[start : start + length]))
        start += length
    return keys


@given(
    texts=SHORT_TEXTS, phrases=st.sets(st.sampled_from(["a a", "a b", "b c", "c a"]), min_size=1)
)
def test_phrases_are_joined_from_left_to_right(tmp_path_factory, texts, phrases):
    directory = tmp_path_factory.mktemp("phrases")
    phrase_batch = pa.record_batch({"key": sorted(phrases), "count": [1] * len(phrases)})
    write_keys(directory / PHRASES_FILE, [phrase_batch])
    vocabulary = ["a", "b", "c"]
    word_codes = np.array([vocabulary.index(word) for text in texts for word in text], np.uint32)
    word_text_indices = np.arange(len(texts)).repeat([len(text) for text in texts])

    keys, codes, text_indices = join_phrases(
        (pa.array(vocabulary), word_codes, word_text_indices), directory
    )

    actual = list(zip(text_indices.tolist(), keys.take(codes).to_pylist(), strict=True))
    expected = [
        (text_index, key)
        for text_index, words in enumerate(texts)
        for key in join_greedily(words, phrases)
    ]
    assert actual == expected


@pytest.mark.parametrize(
    ("threshold", "expected_phrases"), [(0.53, {"new_york", "hot_dog"}), (0.54, {"new_york"})]
)
def test_a_pair_is_a_phrase_if_its_npmi_reaches_the_phrase_threshold(
    tmp_path, threshold, expected_phrases
):
    # "new" and "york" occur only together, so their normalized pointwise mutual information is 1.
    # Among the 400 words, p(hot) = p(dog) = 0.1 and p(hot dog) = 0.05, so that of "hot dog" is
    # log(0.05 / 0.1**2) / -log(0.05) = 0.537.
    lines = [["new", "york"], ["hot", "dog"], ["hot"], ["dog"]] * 20 + [["other"] * 4] * 70
    corpus = write_corpus(tmp_path / "corpus.txt", lines)
    overrides = [
        f"data.train={corpus}",
        f"run_dir={tmp_path}",
        "data.phrases=true",
        f"data.phrase_threshold={threshold}",
    ]

    data = load_model("sgns", overrides).load_or_prepare_data()

    keys = read_keys(data.get_key_file("words")).to_pylist()
    assert set(keys) == {"hot", "dog", "other"} | expected_phrases
