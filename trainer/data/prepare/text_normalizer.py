"""The choice of a word model's normalizer: its tokenizer, its casing and its phrases."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ....sharding.errors import UserError
from ...config.tabular import TOKENIZERS
from ...config.words import TextData
from ...features.feature_set import CodedBlock
from ...features.key_files import write_keys
from ...features.key_normalization import KeyNormalizer
from ...features.phrases import PHRASES_FILE, find_phrases
from ...features.tokenizers import TOKENIZER_FILE, choose_tokenizer, require_segmented_text
from ...features.values import is_list
from ...ids import ID_MASK, LINE_START_FLAG
from ..prepared import PreparationContext
from ..readers.bad_rows import BadRowCounter
from ..readers.formats import detect_file_format
from ..readers.spans import Part
from .text_blocks import TextBlock, TextReader, read_first_block, sample_text, tokenize_block

log = logging.getLogger(__name__)

# The sample from which the tokenizer is inferred.
_MAX_SAMPLED_FILES = 16
_SAMPLED_CHARS_PER_FILE = 1 << 18

# The sample of each block that is checked against the inferred tokenizer.
_SAMPLED_CHARS_PER_BLOCK = 1 << 16
_MIN_CHECKED_CHARS = 100
_MAX_UNSEGMENTED_FRACTION = 0.5  # more than a quotation in another script would account for

# Text in which more words than this end with a comma is a list. Prose has a quarter as many.
_MAX_DELIMITED_FRACTION = 0.3
_DELIMITED_COUNT_MARGIN = 5

# The sample in which phrases are detected.
_MAX_PHRASE_SAMPLE_PARTS = 64
_PHRASE_SAMPLE_WORDS = 1 << 25
_MIN_PHRASE_COUNT = 5


def choose_normalizer(settings: TextData, context: PreparationContext) -> KeyNormalizer:
    """Return the normalizer for the training files, and copy a tokenizer file to the output."""
    paths = context.files["train"]
    if settings.column is None and not context.is_resumed:
        _reject_tabular_files(settings, paths)

    tokenizer = settings.tokenizer
    if tokenizer != "auto" and tokenizer not in TOKENIZERS:
        shutil.copyfile(tokenizer, context.directory / TOKENIZER_FILE)
        tokenizer = TOKENIZER_FILE

    source_schema = context.source.summary.features if context.source else None
    source_normalizer = source_schema.get_text_normalizer() if source_schema else None
    if source_normalizer:
        requested_tokenizer = None if tokenizer == "auto" else tokenizer
        return source_normalizer.with_settings(requested_tokenizer, settings.lowercase)

    if tokenizer == "auto":
        tokenizer = _infer_tokenizer(settings, paths)
    if source_schema and context.is_resumed:
        # The run is from the first release, which recorded no tokenizer.
        return source_schema.ids[0].normalizer
    return KeyNormalizer.from_settings(tokenizer, settings.lowercase)


def check_segmentation(block: TextBlock, normalizer: KeyNormalizer) -> None:
    """Raise a `UserError` if most of `block` is in a script that the tokenizer cannot segment."""
    sample = sample_text(block, _SAMPLED_CHARS_PER_BLOCK)
    if len(sample) > _MIN_CHECKED_CHARS and not sample.isascii():
        require_segmented_text(sample, normalizer.tokenizer, _MAX_UNSEGMENTED_FRACTION)


def write_phrases(
    settings: TextData,
    normalizer: KeyNormalizer,
    reader: TextReader,
    parts: list[Part],
    directory: Path,
) -> None:
    """Detect phrases in a bounded sample of `parts`, and write them to `directory`."""
    block_keys: list[pa.Array] = []
    block_codes: list[np.ndarray] = []
    key_count = 0
    for tokens in _sample_tokens(settings, normalizer, reader, parts, directory):
        block_codes.append(tokens.codes + np.uint32(key_count))
        block_keys.append(tokens.keys.cast(pa.large_string()))
        key_count += len(tokens.keys)

    codes = np.concatenate(block_codes)
    merged_keys = pa.concat_arrays(block_keys).dictionary_encode()
    word_indices = merged_keys.indices.to_numpy()[codes & ID_MASK]
    line_indices = (codes >= LINE_START_FLAG).cumsum()

    words = (merged_keys.dictionary, word_indices, line_indices)
    min_count = max(settings.min_count, _MIN_PHRASE_COUNT)
    phrases = find_phrases(words, min_count, settings.phrase_threshold)
    phrase_count = write_keys(directory / PHRASES_FILE, [phrases])
    log.info("Found %s phrases", f"{phrase_count:,}")


def _sample_tokens(
    settings: TextData,
    normalizer: KeyNormalizer,
    reader: TextReader,
    parts: list[Part],
    directory: Path,
) -> Iterator[CodedBlock]:
    """Yield about `_PHRASE_SAMPLE_WORDS` words, from the beginnings of evenly spaced parts."""
    sampled_parts = _subsample_evenly(parts, _MAX_PHRASE_SAMPLE_PARTS)
    for part in sampled_parts:
        remaining_words = _PHRASE_SAMPLE_WORDS // len(sampled_parts)
        for block in reader.read_blocks(part, normalizer, BadRowCounter(settings.max_bad_rows)):
            if not isinstance(block, str) and is_list(block):
                raise UserError("data.phrases requires text, but data.train holds lists of items.")

            tokens, _ = tokenize_block(block, normalizer, directory)
            yield tokens
            remaining_words -= len(tokens.codes)
            if remaining_words <= 0:
                break


def _subsample_evenly[T](items: list[T], max_count: int) -> list[T]:
    return items[:: len(items) // max_count + 1]


def _infer_tokenizer(settings: TextData, paths: list[Path]) -> str:
    sample = "\n".join(
        sample_text(
            read_first_block(settings, path, KeyNormalizer.from_settings()), _SAMPLED_CHARS_PER_FILE
        )
        for path in _subsample_evenly(paths, _MAX_SAMPLED_FILES)
    )
    _reject_delimited_lists(sample.split())

    tokenizer = choose_tokenizer(sample)
    if tokenizer != "whitespace":
        log.info("The text is not tokenized, so it is read with data.tokenizer=%s", tokenizer)
    return tokenizer


def _reject_tabular_files(settings: TextData, paths: list[Path]) -> None:
    """Raise a `UserError` if `data.format` or a file's suffix indicates a table."""
    has_tabular_format = settings.format not in ("auto", "lines")
    # Any of these settings shows that the user intends the files to be read as text.
    trusts_suffix = settings.format == settings.tokenizer == "auto" and not settings.separator
    for path in _subsample_evenly(paths, _MAX_SAMPLED_FILES):
        if has_tabular_format or (trusts_suffix and detect_file_format(path)):
            raise UserError(
                f"{path} looks like a table. Name its column of text with data.column, or set "
                "data.format=lines to read the whole file as text."
            )


def _reject_delimited_lists(words: list[str]) -> None:
    """Raise a `UserError` if too many whitespace-separated `words` end with a list delimiter."""
    max_delimited_count = _MAX_DELIMITED_FRACTION * len(words) + _DELIMITED_COUNT_MARGIN
    for delimiter in ",;":
        delimited_count = sum(1 for word in words if len(word) > 1 and word[-1] == delimiter)
        if delimited_count > max_delimited_count:
            raise UserError(
                f"data.train looks like lists of items. Set data.separator='{delimiter}' to keep "
                "each item whole, or data.tokenizer=words to read it as prose."
            )
