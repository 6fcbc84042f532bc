"""Preparation of text: a uint32 id per word, with `LINE_START_FLAG` on a line's first word."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ....sharding.errors import NoRowsError, UserError
from ...config.words import TextData
from ...features.key_normalization import KeyNormalizer
from ...features.schema import Schema
from ..parallel.chunk import ROW_COUNT, Chunk
from ..prefetching import map_with_prefetch
from ..prepared import DataSummary, PreparationContext, PreparedDataset
from ..readers.bad_rows import BadRowCounter
from ..readers.spans import Part
from ..vocabulary.id_statistics import EvictionPolicy
from ..vocabulary.table_update import VocabularyRules
from .data_time import find_latest_time
from .staging import Block, Encoder, stage_parts
from .text_blocks import TextBlock, TextReader, read_first_block, tokenize_block
from .text_normalizer import check_segmentation, choose_normalizer, write_phrases
from .writer import ChunkWriter

log = logging.getLogger(__name__)

KEY_FILE = "keys-words.safetensors"

_TABLE = "words"
_TOKENS = "tokens"  # the only array
_CODED_TABLES = {_TOKENS: _TABLE}
_LINE_COUNT = "lines"  # the counter of a chunk's lines

_MAX_LINES_PER_WORD = 0.99
_MAX_FIRST_WORDS_LENGTH = 1 << 20  # in characters of raw text, or in lines of a column
# Tokenizers that rely on spaces between words, in all scripts or in all but Chinese.
_SPACE_DEPENDENT_TOKENIZERS = ("whitespace", "words", "chinese")


def prepare_text(settings: TextData, context: PreparationContext) -> DataSummary:
    """Write the vocabulary and the token array. This is a collective call."""
    communicator = context.communicator
    normalizer = communicator.run_on_rank_zero(lambda: choose_normalizer(settings, context))
    attachments = context.copy_normalizer_files([normalizer])
    reader = TextReader(settings, context.files["train"])
    parts = communicator.run_on_rank_zero(reader.split_into_parts)

    if settings.phrases and not normalizer.has_phrases:
        communicator.run_on_rank_zero(
            lambda: write_phrases(settings, normalizer, reader, parts, context.directory)
        )
        normalizer = normalizer.model_copy(update={"has_phrases": True})
        attachments = normalizer.required_files

    # Encode the raw files into chunks.
    bad_rows = BadRowCounter(settings.max_bad_rows)
    encoder = _create_encoder(context, settings, reader, normalizer)
    chunks = stage_parts(context, "train", parts, encoder, bad_rows)
    bad_rows.log_skipped_rows()
    word_count = sum(chunk.counters[ROW_COUNT] for chunk in chunks)
    _check_text(context, chunks, word_count)

    # Build the vocabulary, and write the tokens with their ids.
    writer = ChunkWriter(context, chunks, _CODED_TABLES)
    source = context.open_source_vocabulary(_TABLE, normalizer)
    eviction = EvictionPolicy.from_settings(settings)
    rules = VocabularyRules(KEY_FILE, settings.min_count, source, eviction)
    latest_time = find_latest_time(context, settings)
    vocabularies = writer.build_vocabularies({_TABLE: rules}, latest_time)

    vocabulary_size = vocabularies.sizes[_TABLE]
    if vocabulary_size < 2:
        description = "one word" if vocabulary_size else "empty"
        raise UserError(
            f"The vocabulary is {description}: of the {word_count:,} words in data.train, too few "
            f"occur {settings.min_count} times. Lower data.min_count."
        )
    writer.write_arrays(vocabularies)
    log.info("%s words, with a vocabulary of %s", f"{word_count:,}", f"{vocabulary_size:,}")

    return DataSummary(
        examples={"train": word_count},
        key_files={_TABLE: KEY_FILE, "contexts": KEY_FILE},
        features=Schema.from_text_normalizer(normalizer),
        attachments=attachments,
        time=latest_time,
        changes=vocabularies.changes,
    )


def read_first_words(
    settings: TextData, file: Path, data: PreparedDataset
) -> tuple[pa.Array, np.ndarray]:
    """Tokenize the beginning of `file` in the same way as `data`.

    Returns:
        The keys, and each word's uint32 index into them, with `LINE_START_FLAG` set where a line
        starts.
    """
    normalizer = data.summary.features.ids[0].normalizer
    block = read_first_block(settings, file, normalizer)
    tokens, _ = tokenize_block(block[:_MAX_FIRST_WORDS_LENGTH], normalizer, data.directory)
    return tokens


def _create_encoder(
    context: PreparationContext, settings: TextData, reader: TextReader, normalizer: KeyNormalizer
) -> Encoder:
    # An inferred tokenizer was chosen from a sample, so later text may not suit it.
    checks_segmentation = (
        not context.is_resumed
        and settings.tokenizer == "auto"
        and normalizer.tokenizer in _SPACE_DEPENDENT_TOKENIZERS
    )

    def encode_block(block: TextBlock) -> Block:
        if checks_segmentation:
            check_segmentation(block, normalizer)
        tokens, line_count = tokenize_block(block, normalizer, context.directory)
        return {_TOKENS: tokens, ROW_COUNT: len(tokens.codes), _LINE_COUNT: line_count}

    def encode_part(part: Part, bad_rows: BadRowCounter, thread_count: int) -> Iterator[Block]:
        return map_with_prefetch(
            encode_block, reader.read_blocks(part, normalizer, bad_rows), thread_count
        )

    return Encoder(encode_part, _CODED_TABLES, specs={})


def _check_text(context: PreparationContext, chunks: list[Chunk], word_count: int) -> None:
    if not word_count:
        raise NoRowsError(f"data.train: {context.files['train'][0]} holds no words.")

    # A resumed run's text has passed the checks of the release that started the run.
    if context.is_resumed:
        return
    line_count = sum(chunk.counters[_LINE_COUNT] for chunk in chunks)
    if line_count > _MAX_LINES_PER_WORD * word_count:
        raise UserError(
            f"data.train has one word to a line ({word_count:,} words in {line_count:,} lines), so "
            "words have no context to learn from. Put each sentence on one line, or set "
            "data.separator to the string between its items."
        )
