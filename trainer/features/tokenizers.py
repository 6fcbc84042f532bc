"""Tokenization, for data preparation and for every later query.

The built-in tokenizers first split a text at white space into chunks, and then each chunk into
words. A trained tokenizer is a Hugging Face tokenizer.json.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...sharding.errors import UserError

TOKENIZER_FILE = "tokenizer.json"

# Letters and digits, with the punctuation inside "don't", "u.s" and "1,000"; or an emoji.
_SIMPLE_WORD = r"\w+(?:['’.]\w+|(?<=\d),\d{3}\b)*|(?=[\p{Extended_Pictographic}\p{RI}])\X"  # noqa: RUF001
# Unicode's word boundaries (UAX 29), tailored as in search engines to keep C++ and C# whole.
_UNICODE_SEGMENT = r"(?wV1)\b\pL(?:\+\+|#)(?![\pL\pN+#])|\X+?\b"
_WORD_CHARACTER = r"[\pL\p{Nd}\p{Extended_Pictographic}\p{RI}]"
_GRAPHEME = r"\X"

# Sequences that are too long for one word, in the scripts that have no spaces between words.
_CLAUSE_PATTERNS = {
    "Japanese": r"\p{Hiragana}\p{Han}+\p{Hiragana}+\p{Han}|\p{Hiragana}{9}|\p{Hiragana}[。、]",
    "Thai": r"\p{Thai}{25}",
    "Lao": r"\p{Lao}{25}",
    "Khmer": r"\p{Khmer}{25}",
    "Myanmar": r"\p{Myanmar}{25}",
    "Chinese": r"\p{Han}{9}|\p{Han}[，。、；]\p{Han}",  # noqa: RUF001
}
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_MAX_QUOTED_FRACTION = 0.03  # of a text's characters, which may be quotations in another script

_TRAILING_PUNCTUATION = r"[\pL\pM\pN][,.;:!?)\]\"”»।،]+$"
_MAX_PUNCTUATED_FRACTION = 0.02  # of the chunks of tokenized text; prose has five times as many


def split_at_whitespace(texts: pa.Array) -> tuple[pa.DictionaryArray, pa.Array]:
    """Return the chunks of all texts, and the index of each chunk's text."""
    chunk_lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))
    chunks = chunk_lists.flatten()
    text_indices = chunk_lists.value_parent_indices()

    is_nonempty = pc.greater(pc.binary_length(chunks), 0)
    if not pc.all(is_nonempty).as_py():
        chunks = chunks.filter(is_nonempty)
        text_indices = text_indices.filter(is_nonempty)
    return chunks.dictionary_encode(), text_indices


def tokenize_chunks(
    chunks: pa.DictionaryArray, text_indices: pa.Array, tokenizer: str, unicode_boundaries: bool
) -> tuple[pa.DictionaryArray, pa.Array]:
    """Split chunks into words. Python is slow, so it splits each distinct chunk only once.

    Args:
        chunks: From `split_at_whitespace`.
        text_indices: The index of each chunk's text.
        tokenizer: One of the built-in `TOKENIZERS`.
        unicode_boundaries: See `KeyNormalizer.uses_unicode_word_boundaries`.

    Returns:
        The words, and the index of each word's text.
    """
    if tokenizer == "whitespace":
        return chunks, text_indices

    split_chunk = _build_splitter(tokenizer, unicode_boundaries)
    word_lists = pa.array(map(split_chunk, chunks.dictionary.to_pylist()), pa.list_(pa.string()))
    encoded = word_lists.flatten().dictionary_encode()
    code_lists = pa.ListArray.from_arrays(word_lists.offsets, encoded.indices).take(chunks.indices)
    words = pa.DictionaryArray.from_arrays(code_lists.flatten(), encoded.dictionary)
    return words, text_indices.take(code_lists.value_parent_indices())


def tokenize_chunk_list(chunks: list[str], tokenizer: str, unicode_boundaries: bool) -> list[str]:
    """Like `tokenize_chunks`, for the Python strings of one text."""
    split_chunk = _build_splitter(tokenizer, unicode_boundaries)
    return [word for chunk in chunks for word in split_chunk(chunk)]


def run_trained_tokenizer(texts: pa.Array, path: str) -> tuple[pa.DictionaryArray, pa.Array]:
    """Return the tokens that a tokenizer.json gives, and the index of each token's text."""
    tokenizer = _load_trained_tokenizer(path)
    encodings = tokenizer.encode_batch(
        texts.to_pylist(), add_special_tokens=False, padding=None, truncation=None
    )
    id_lists = pa.array([encoding.ids for encoding in encodings], pa.list_(pa.uint32()))
    encoded = id_lists.flatten().dictionary_encode()
    keys = pa.array(tokenizer.decode_tokens(encoded.dictionary.to_pylist()), pa.string())
    return pa.DictionaryArray.from_arrays(encoded.indices, keys), id_lists.value_parent_indices()


def get_token_keys(path: str, count: int) -> list[str]:
    """Return the keys of the first `count` token ids of a tokenizer.json."""
    return _load_trained_tokenizer(path).decode_tokens(list(range(count)))


def choose_tokenizer(sample: str) -> str:
    """Choose the built-in tokenizer for a sample of the text, or raise UserError if none fits."""
    chunks = pa.array(sample.split(), pa.string())
    script, _ = _find_unsegmented_script(chunks, _MAX_QUOTED_FRACTION)
    if script == "Chinese":
        return "chinese"

    require_segmented_text(sample, "words")
    if _compute_matching_fraction(chunks, _UNSPACED_SCRIPT) > _MAX_QUOTED_FRACTION:
        return "whitespace"  # it is already segmented, and Unicode's rules would split its words

    is_punctuated = pc.match_substring_regex(chunks, _TRAILING_PUNCTUATION)
    punctuated_count = pc.sum(is_punctuated, min_count=0).as_py()
    return "words" if punctuated_count > _MAX_PUNCTUATED_FRACTION * len(chunks) else "whitespace"


def require_segmented_text(
    sample: str, tokenizer: str | None, max_fraction: float = _MAX_QUOTED_FRACTION
) -> None:
    """Raise UserError if `tokenizer` would take whole clauses of `sample` for words.

    Such a model would train without an error, and be useless.

    Args:
        sample: Raw text.
        tokenizer: The name of a built-in tokenizer.
        max_fraction: The fraction of the characters that may be in unsegmented clauses.
    """
    chunks = pa.array(sample.split(), pa.string())
    script, clause = _find_unsegmented_script(chunks, max_fraction)
    if script is None or (script == "Chinese" and tokenizer == "chinese"):
        return
    raise UserError(
        f"data.train has {script} text without spaces between its words, such as "
        f"{clause[:20]!r}. Segment it into words first, or set data.tokenizer to "
        "chinese, characters or a tokenizer.json."
    )


def _find_unsegmented_script(chunks: pa.Array, max_fraction: float) -> tuple[str | None, str]:
    """Return the script whose clauses exceed `max_fraction` of the text, and one such clause."""
    for script, pattern in _CLAUSE_PATTERNS.items():
        if _compute_matching_fraction(chunks, pattern) > max_fraction:
            clauses = chunks.filter(pc.match_substring_regex(chunks, pattern))
            return script, clauses[0].as_py()
    return None, ""


def _compute_matching_fraction(chunks: pa.Array, pattern: str) -> float:
    """Return the fraction of all characters that are in chunks that contain `pattern`."""
    lengths = pc.utf8_length(chunks).to_numpy()
    is_match = np.asarray(pc.match_substring_regex(chunks, pattern))
    return lengths[is_match].sum() / max(lengths.sum(), 1)


@cache
def _build_splitter(tokenizer: str, unicode_boundaries: bool) -> Callable[[str], list[str]]:
    """Return the function that splits one chunk into words."""
    import regex

    if tokenizer == "chinese":
        return _build_chinese_splitter()
    if tokenizer == "characters":
        return regex.compile(_GRAPHEME).findall
    if not unicode_boundaries:
        return regex.compile(_SIMPLE_WORD).findall

    find_segments = regex.compile(_UNICODE_SEGMENT).findall
    is_word = regex.compile(_WORD_CHARACTER).search

    def split_chunk(chunk: str) -> list[str]:
        # Most chunks are one ASCII word, possibly followed by one punctuation mark.
        if chunk.isascii() and chunk.isalnum():
            return [chunk]
        if chunk.isascii() and chunk[:-1].isalnum() and chunk[-1] in ",.;:!?)":
            return [chunk[:-1]]
        return list(filter(is_word, find_segments(chunk)))

    return split_chunk


def _build_chinese_splitter() -> Callable[[str], list[str]]:
    import regex
    import rjieba

    is_word = regex.compile(_SIMPLE_WORD).match

    def split_chunk(chunk: str) -> list[str]:
        return list(filter(is_word, rjieba.cut(chunk)))

    return split_chunk


@cache
def _load_trained_tokenizer(path: str) -> Any:
    try:
        import tokenizers

        return tokenizers.Tokenizer.from_file(path).compile()
    except (ImportError, AttributeError):
        raise UserError("A tokenizer.json needs an extra: pip install 'tokenizers>=1'") from None
    except ValueError as error:
        raise UserError(f"data.tokenizer: cannot load {path}: {error}") from None
