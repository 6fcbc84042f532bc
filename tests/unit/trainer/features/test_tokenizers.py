"""Tokenizing a word model's corpus and its queries."""

import json
import unicodedata

import numpy as np
import pytest

from shardvec import Embeddings, UserError
from shardvec.trainer.models.registry import open_vectors
from tests.prepared_data import decode_lines, prepare_corpus, read_words, write_input

PROSE = '"Don\'t go," she said.\nThe U.S. paid 1,000 (नमस्ते) 👩‍🚀!\n'
PROSE_WORDS = [["Don't", "go", "she", "said"], ["The", "U.S", "paid", "1,000", "नमस्ते", "👩‍🚀"]]
ENGLISH = "".join(
    f"The word{index} of thing{index} is here, and item{index} too.\n" for index in range(40)
)
CHINESE = "数学是研究数量、结构以及空间的学科。\n"
COMMA_SEPARATED_ITEMS = "TV-100, PC-200, TV-200\nPC-200, TV-100, TV-200\n" * 9

WORDPIECE_TEXT = "Playing worked\n"
WORDPIECE_TOKENIZER = {
    "version": "1.0",
    "model": {
        "type": "WordPiece",
        "vocab": {"[UNK]": 0, "play": 1, "##ing": 2, "##ed": 3, "work": 4},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    },
    "pre_tokenizer": {"type": "Whitespace"},
    "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},  # must be ignored
}


@pytest.fixture
def wordpiece_overrides(tmp_path):
    """Overrides that select `WORDPIECE_TOKENIZER`, which is written to wordpiece.json."""
    path = write_input(tmp_path / "wordpiece.json", json.dumps(WORDPIECE_TOKENIZER))
    return [f"data.tokenizer={path}", "data.lowercase=true", "data.min_count=1"]


@pytest.mark.parametrize(
    ("text", "tokenizer", "expected"),
    [
        (PROSE, "auto", PROSE_WORDS),
        (PROSE, "whitespace", [line.split() for line in PROSE.splitlines()]),
        ("go , she said .\n", "auto", [["go", ",", "she", "said", "."]]),
        (CHINESE, "auto", [["数学", "是", "研究", "数量", "结构", "以及", "空间", "的", "学科"]]),
        ("数学 是 学科\n", "auto", [["数学", "是", "学科"]]),
        ("q\u0301e\u0301 b\n", "characters", [["q\u0301", "é", "b"]]),
    ],
    ids=["prose", "whitespace", "pretokenized", "Chinese", "segmented Chinese", "characters"],
)
def test_text_is_split_into_words(tmp_path, text, tokenizer, expected):
    assert decode_lines(prepare_corpus(tmp_path, text, f"data.tokenizer={tokenizer}")) == expected


def test_word_tokenizer_retains_punctuation_that_belongs_to_a_word(tmp_path):
    text = "C++, C# or C. l'été 3.14 a:b e-mail x² 1,5 ok.\n"
    expected = {"C++", "C#", "or", "C", "l'été", "3.14", "a:b", "e", "mail", "x", "1,5", "ok"}
    assert set(read_words(prepare_corpus(tmp_path, text, "data.tokenizer=words"))) == expected


def test_separator_does_not_split_hyphenated_items(tmp_path):
    dataset = prepare_corpus(tmp_path, COMMA_SEPARATED_ITEMS, "data.separator=,")
    assert set(read_words(dataset)) == {"TV-100", "TV-200", "PC-200"}


def test_english_with_one_chinese_name_is_accepted(tmp_path):
    dataset = prepare_corpus(tmp_path, ENGLISH + "It is called 中华人民共和国国务院\n")
    assert "called" in read_words(dataset)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COMMA_SEPARATED_ITEMS, r"data\.separator=','"),
        (COMMA_SEPARATED_ITEMS.replace(" ", ""), r"one word to a line.*data\.separator"),
        ("".join(f"{index}数学は量や構造を研究する学問です\n" for index in range(5)), "Segment it"),
        (ENGLISH + "猫は魚を食べるのが好きです。\n" * 10, "Japanese text without spaces"),
    ],
    ids=["commas and spaces", "commas", "Japanese", "partly Japanese"],
)
def test_text_that_the_default_tokenizer_would_split_incorrectly_is_rejected(
    tmp_path, text, message
):
    with pytest.raises(UserError, match=message):
        prepare_corpus(tmp_path, text)


def test_trained_tokenizer_splits_the_corpus(tmp_path, wordpiece_overrides):
    dataset = prepare_corpus(tmp_path, WORDPIECE_TEXT, *wordpiece_overrides)
    assert decode_lines(dataset) == [["play", "##ing", "work", "##ed"]]


def test_trained_tokenizer_is_stored_and_splits_queries(train_model, tmp_path, wordpiece_overrides):
    path = write_input(tmp_path / "text", WORDPIECE_TEXT)
    run_dir = train_model("sgns", tmp_path / "run", f"data.train={path}", *wordpiece_overrides)
    (tmp_path / "wordpiece.json").unlink()

    with open_vectors(run_dir, None) as vectors:
        _, ids = vectors.embed_query("WORKING")
        assert ids == [vectors.find_id("work"), vectors.find_id("##ing")]


def test_queries_are_normalized_as_the_corpus_was(train_model, tmp_path):
    line = "café İstanbul istanbul\n"
    path = write_input(tmp_path / "text", (line + unicodedata.normalize("NFD", line)) * 5)
    run_dir = train_model("sgns", tmp_path / "run", f"data.train={path}", "data.lowercase=true")

    with Embeddings(run_dir) as words:
        assert words.keys == ["istanbul", "café"]
        np.testing.assert_array_equal(words["CAFE\u0301"], words["café"])
