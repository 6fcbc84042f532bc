"""Scoring word vectors on a file of analogies or of similarity ratings."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa

from ....sharding.errors import UserError
from ...arrays import l2_normalize
from ...data.readers.delimited import split_line
from ...data.readers.files import find_files
from ...data.readers.spans import Span
from ...data.readers.text import read_text
from ...export.vectors import CheckpointVectors
from ...ids import ID_MASK, LINE_START_FLAG
from ...metrics.words import WordVectorEvaluator

_MAX_FILE_CHARACTERS = 64 << 20
_MAX_SCORED_WORDS = 50_000
_ANALOGY_WORDS = 4


def evaluate_vectors(
    vectors: CheckpointVectors, path: Path, most_frequent: int, encoding: str = "utf-8"
) -> dict[str, float]:
    """Score the `most_frequent` words on the analogies or similarity ratings in `path`."""
    ids = vectors.filter_occupied_ids(np.arange(min(len(vectors), most_frequent)))
    return evaluate_word_vectors(
        WordVectorEvaluator(vectors.get_keys(ids).to_pylist(), vectors.read_vectors(ids)),
        path,
        encoding,
    )


def compute_neighbor_auc(
    vectors: CheckpointVectors, keys: pa.Array, codes: np.ndarray
) -> dict[str, float]:
    """Measure how often a word has a higher cosine with the next known word than with a random one.

    Args:
        vectors: The word vectors.
        keys: The distinct words of a text.
        codes: For each word of the text, its index in `keys`, plus `LINE_START_FLAG` if it starts a
            line.
    """
    ids = vectors.lookup_exact_keys(keys)[codes & ID_MASK]
    is_known = ids < len(vectors)
    ids = ids[is_known][:_MAX_SCORED_WORDS]
    line_numbers = (codes >= LINE_START_FLAG).cumsum()[is_known][:_MAX_SCORED_WORDS]
    pair_starts = np.flatnonzero(np.diff(line_numbers) == 0)
    if not len(pair_starts):
        return {}

    units = l2_normalize(vectors.read_vectors(ids))
    shuffled_starts = np.random.default_rng(0).permutation(pair_starts)
    differences = units[pair_starts + 1] - units[shuffled_starts + 1]
    margins = np.einsum("ij,ij->i", units[pair_starts], differences)
    return {"neighbour_auc": float(np.sign(margins).mean() + 1) / 2}


def evaluate_word_vectors(
    lexicon: WordVectorEvaluator, path: Path, encoding: str = "utf-8"
) -> dict[str, float]:
    """Return Spearman's correlation if most lines have a rating, else the analogy accuracy."""
    rows = _read_rows(path, encoding)
    ratings = {
        number: rating for number, row in rows.items() if (rating := _parse_rating(row)) is not None
    }
    has_ratings = 2 * len(ratings) >= len(rows)
    if has_ratings:
        valid_lines = list(ratings)
    else:
        valid_lines = [number for number, row in rows.items() if len(row) == _ANALOGY_WORDS]
    _check_lines(path, list(rows), valid_lines)

    if has_ratings:
        metric = "spearman"
        pairs = [rows[number][:2] for number in valid_lines]
        value, scored_count = lexicon.compute_rank_correlation(pairs, list(ratings.values()))
    else:
        metric = "analogy"
        value, scored_count = lexicon.compute_analogy_accuracy(
            [rows[number] for number in valid_lines]
        )
    if value is None:
        raise UserError(
            f"Too few lines of {path} have only known words: "
            f"{scored_count} of {len(valid_lines):,}."
        )
    return {metric: value, "scored": scored_count, "skipped": len(valid_lines) - scored_count}


def _check_lines(path: Path, all_lines: list[int], valid_lines: list[int]) -> None:
    """Only a title or a header, before the first valid line, may have another form."""
    expectation = "expected two words and a rating, or the four words of an analogy."
    if not valid_lines:
        raise UserError(f"{path}: {expectation}")
    invalid_lines = {number for number in all_lines if number > valid_lines[0]} - set(valid_lines)
    if invalid_lines:
        raise UserError(f"{path}, line {min(invalid_lines):,}: {expectation}")


def _read_rows(path: Path, encoding: str) -> dict[int, list[str]]:
    """Return each line's cells by line number, without blank lines, comments and section names."""
    text = ""
    for block in read_text(Span(find_files([path], "FILE")[0]), encoding):
        text += block
        if len(text) > _MAX_FILE_CHARACTERS:
            raise UserError(f"{path} is too large to be a list of analogies or ratings.")
    lines = {
        number: line
        for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1)
        if not line.lstrip('" ').startswith((":", "#"))
    }

    # The separator is inferred from the middle line, which is neither a title nor a header.
    word_lines = [line for line in lines.values() if re.search(r"\w", line)] or ["-"]
    separator, middle_cells = split_line(word_lines[len(word_lines) // 2])
    rows = {}
    for number, line in lines.items():
        cells = split_line(line, separator)[1] if len(middle_cells) > 2 else line.split()
        row = [cell.strip() for cell in cells if cell.strip()]
        if row:
            rows[number] = row
    return rows


def _parse_rating(row: list[str]) -> float | None:
    """Return the first number after two words, if there is one."""
    for cell in row[2:]:
        text = unicodedata.normalize("NFKC", cell)
        if re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", text, re.IGNORECASE):
            return float(text.replace(",", "."))
    return None
