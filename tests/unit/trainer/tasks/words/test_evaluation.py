"""The scores of word vectors on analogies and similarity ratings, compared with gensim's."""

import numpy as np
import pytest
from gensim.models import KeyedVectors

from shardvec.sharding.errors import UserError
from shardvec.trainer.models.registry import open_vectors
from shardvec.trainer.tasks.words.evaluation import evaluate_vectors
from tests.support import TOPICS, WORDS_PER_TOPIC, export_to_path

VOCABULARY_SIZE = TOPICS * WORDS_PER_TOPIC
PAIR_COUNT = 600

# Each is a header, and a template for a line with two words and the integer part of a rating.
RATING_FORMATS = {
    "tabs and a comment": ("# comment\n", "{}\t{}\t{}.5"),
    "commas and headers": ("Ratings\nWord 1,Word 2,Human (mean)\n\n", "{},{},{}.5"),
    "semicolons and decimal commas": ("", "{};{};{},5"),
    "spaces and extra columns": ("", "{} {} N {}.5 7"),
    "full-width digits": ("", "{}\t{}\t{}\N{FULLWIDTH FULL STOP}\N{FULLWIDTH DIGIT FIVE}"),
}


@pytest.fixture(scope="module")
def vectors(word_run):
    with open_vectors(word_run, None) as word_vectors:
        yield word_vectors


@pytest.fixture(scope="module")
def gensim_vectors(vectors, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "vectors.bin"
    export_to_path(vectors, path)
    return KeyedVectors.load_word2vec_format(path, binary=True)


@pytest.fixture(scope="module")
def word_pairs():
    """Pairs of upper-case words of one topic. One word of each topic is not in the vocabulary."""
    random = np.random.default_rng(0)
    pairs = []
    for topic in random.integers(TOPICS, size=PAIR_COUNT):
        word_indices = random.permutation(WORDS_PER_TOPIC + 1)[:2]
        pairs.append([f"T{topic}_É{index}" for index in word_indices])
    return pairs


@pytest.fixture(scope="module")
def gensim_spearman(gensim_vectors, word_pairs, tmp_path_factory):
    path = tmp_path_factory.mktemp("ratings") / "ratings.tsv"
    path.write_text("\n".join(format_ratings(word_pairs, "{}\t{}\t{}.5")))
    _, spearman, _ = gensim_vectors.evaluate_word_pairs(path)
    return spearman.statistic


@pytest.fixture(params=RATING_FORMATS)
def ratings_file(request, word_pairs, tmp_path):
    header, line_template = RATING_FORMATS[request.param]
    path = tmp_path / "ratings.txt"
    path.write_text(header + "\r\n".join(format_ratings(word_pairs, line_template)))
    return path


def format_ratings(word_pairs, line_template):
    return [line_template.format(*pair, index % 7) for index, pair in enumerate(word_pairs)]


def test_analogy_accuracy_matches_gensim(vectors, gensim_vectors, word_pairs, tmp_path):
    questions = [
        " ".join(first + second)
        for first, second in zip(word_pairs[::2], word_pairs[1::2], strict=True)
    ]
    path = tmp_path / "questions.txt"
    path.write_text(": section\n" + "\n".join(questions))
    accuracy, sections = gensim_vectors.evaluate_word_analogies(path, restrict_vocab=250)
    totals = sections[-1]
    scored_count = len(totals["correct"]) + len(totals["incorrect"])
    assert accuracy > 0

    assert evaluate_vectors(vectors, path, most_frequent=250) == {
        "analogy": accuracy,
        "scored": scored_count,
        "skipped": len(questions) - scored_count,
    }


def test_similarity_correlation_matches_gensim(vectors, gensim_spearman, ratings_file):
    metrics = evaluate_vectors(vectors, ratings_file, VOCABULARY_SIZE)
    assert metrics["spearman"] == pytest.approx(gensim_spearman, abs=1e-4)


def test_a_malformed_rating_is_reported_with_its_line_number(vectors, ratings_file):
    ratings_file.write_text(ratings_file.read_text() + "\nunpaired\n")
    with pytest.raises(UserError, match=r"line 60\d: expected two words and a rating"):
        evaluate_vectors(vectors, ratings_file, VOCABULARY_SIZE)
