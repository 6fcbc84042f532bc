"""Prepared data is reused until the input, or a setting that affects preparation, changes."""

import pytest

from tests.prepared_data import CORPUS_TEXT, decode_lines, prepare_corpus_files, write_input


@pytest.fixture
def corpus_path(tmp_path):
    return write_input(tmp_path / "text", CORPUS_TEXT)


@pytest.fixture
def cached_dataset(corpus_path):
    return prepare_corpus_files(corpus_path)


def test_training_settings_reuse_the_cached_data(corpus_path, cached_dataset):
    dataset = prepare_corpus_files(corpus_path, "data.sample=0.5", "model.dim=3")
    assert dataset.directory == cached_dataset.directory


def test_vocabulary_setting_invalidates_the_cached_data(corpus_path, cached_dataset):
    dataset = prepare_corpus_files(corpus_path, "data.min_count=2")
    assert dataset.directory != cached_dataset.directory


@pytest.mark.usefixtures("cached_dataset")
def test_modified_input_invalidates_the_cached_data(corpus_path):
    write_input(corpus_path, CORPUS_TEXT.replace("a", "c") + " ")
    assert decode_lines(prepare_corpus_files(corpus_path))[1] == ["b", "c"]
