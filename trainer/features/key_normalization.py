"""Key normalization: how a feature's raw values become the keys of its table."""

import re
import string
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from ..arrays import get_string_buffers
from ..config.tabular import TOKENIZERS
from .phrases import PHRASES_FILE, TokenizedTexts, join_phrases
from .tokenizers import (
    TOKENIZER_FILE,
    run_trained_tokenizer,
    split_at_whitespace,
    tokenize_chunk_list,
    tokenize_chunks,
)
from .values import LOST_DIGITS_REASON, drop_missing_keys, encode_distinct_ids, require_valid

# The variants in which tools write one id. A hexadecimal id such as 1e10 matches none.
_INTEGRAL_FLOAT = r"^(-?[1-9]\d{0,14}|0)\.0+$"
_FLOAT = r"-?[1-9]\d*\.0+|-0\.0+|-?\d\.\d+[eE][-+]?\d+|-?\d+[eE][-+]\d+"
_TIMESTAMP = r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d(?:\.\d*[1-9])?)\.?0*(?:Z|\+00(?::?00)?)?"
_DECIMAL_COMMA_NUMBER = r"^-?\d+(,\d+)?([eE][-+]\d+)?$"
_LITERALS = {
    "nan": None,
    "NaN": None,
    "True": "true",
    "TRUE": "true",
    "False": "false",
    "FALSE": "false",
}
_VARIANT = f"^({'|'.join([_FLOAT, _TIMESTAMP, *_LITERALS])})$"
_VARIANT_BYTES = b".+-UuLlNn"  # every match of _VARIANT contains one of these

# A value is canonical if it has only these bytes and none of these substrings.
_CANONICAL_BYTES = (string.ascii_letters + string.digits + "\0_-").encode()
_NONCANONICAL_SUBSTRINGS = [text.encode() for text in ["e-", "E-", "NaT", *_LITERALS]]

_MAX_ASCII = 127


class KeyNormalizer(BaseModel):
    """The normalization rules of a feature. They are fixed for a run, whose ids depend on them."""

    tokenizer: str | None = None  # one of `TOKENIZERS`, or a file that is stored with the run
    casing: Literal["kept", "simple", "full"] = "kept"  # or one of Unicode's lowercase mappings
    version: Literal[1, 2] = 1  # the stored form of the flags below, which code tests instead
    has_phrases: bool = False  # whether the run stores phrases to join

    # Whether "7.0" and "7", or "TRUE" and "true", are one id.
    canonicalizes_ids: bool = Field(True, exclude=True)
    # Whether text is converted to Unicode's normal form C.
    normalizes_unicode: bool = Field(True, exclude=True)
    # Whether the `words` tokenizer follows Unicode's word boundaries, or a simpler pattern.
    uses_unicode_word_boundaries: bool = Field(True, exclude=True)
    # Whether a cell such as "[1, 2]" is a list, and `data.separator` splits plain-text lines.
    reads_bracketed_lists: bool = Field(True, exclude=True)

    def model_post_init(self, _: object) -> None:
        """Migrate `version` to the flags. Version 1 takes ids and characters as written."""
        if self.version == 1:
            self.canonicalizes_ids = False
            self.normalizes_unicode = False
            self.uses_unicode_word_boundaries = False
            self.reads_bracketed_lists = False

    @classmethod
    def from_settings(cls, tokenizer: str | None = None, lowercase: bool = False) -> Self:
        """Create the normalizer of a new run."""
        return cls(tokenizer=tokenizer, casing="full" if lowercase else "kept", version=2)

    @property
    def required_files(self) -> list[str]:
        """The names of the files that it needs, which are stored with the run."""
        names = []
        if self.tokenizer == TOKENIZER_FILE:
            names.append(TOKENIZER_FILE)
        if self.has_phrases:
            names.append(PHRASES_FILE)
        return names

    def with_settings(self, tokenizer: str | None, lowercase: bool) -> Self:
        """Return this normalizer if the settings agree with it, and otherwise a new one.

        A `tokenizer` of None keeps the present one.
        """
        is_lowercase = self.casing != "kept"
        if tokenizer in (None, self.tokenizer) and lowercase == is_lowercase:
            return self
        return self.from_settings(tokenizer or self.tokenizer, lowercase)

    def normalize_texts(self, texts: pa.Array) -> pa.Array:
        """Apply the casing and the Unicode normalization."""
        is_ascii = get_string_buffers(texts)[1].max(initial=0) <= _MAX_ASCII
        if not is_ascii and (self.normalizes_unicode or self.casing == "full"):
            is_non_ascii = pc.invert(pc.string_is_ascii(texts))
            texts = _map_where(texts, is_non_ascii, self._normalize_text)

        if self.casing == "kept":
            return texts
        return pc.utf8_lower(texts) if self.casing == "simple" else pc.ascii_lower(texts)

    def encode_keys(
        self, values: pa.Array, decimal_mark: str | None = "."
    ) -> tuple[pa.Array, np.ndarray]:
        """Normalize a column of ids.

        Returns:
            The keys, and each value's index into them, which is `len(keys)` if it is missing.

        Raises:
            BadValuesError: For a float that is too large to identify one integer.
        """
        keys, codes = encode_distinct_ids(values)
        if self.canonicalizes_ids:
            if decimal_mark == "," and _are_decimal_comma_numbers(keys):
                keys = pc.replace_substring(keys, ",", ".")
            keys, is_rounded = _canonicalize_keys(keys)
            require_valid(~np.append(is_rounded, False)[codes], values, LOST_DIGITS_REASON)
            keys, codes = drop_missing_keys(keys, codes)
        return self.normalize_texts(keys), codes

    def are_canonical(self, joined_keys: bytes) -> bool:
        """Whether `encode_keys` certainly leaves these NUL-terminated values unchanged.

        This is a fast, conservative test. It is false for empty input.
        """
        if not joined_keys or not self.canonicalizes_ids or self.casing != "kept":
            return False
        if joined_keys.translate(None, _CANONICAL_BYTES):
            return False
        return not any(substring in joined_keys for substring in _NONCANONICAL_SUBSTRINGS)

    def renormalize_keys(self, keys: pa.Array) -> pa.Array:
        """Normalize the keys of another vocabulary.

        A key becomes null if its normalized form is already in that vocabulary.
        """
        are_ids = self.canonicalizes_ids and not self.tokenizer
        normalized = self.normalize_texts(_canonicalize_keys(keys)[0] if are_ids else keys)
        is_changed = pc.not_equal(normalized, keys)
        existing_keys = keys.filter(pc.is_in(keys, normalized.filter(is_changed)))
        is_collision = pc.and_(is_changed, pc.is_in(normalized, existing_keys))
        return pc.if_else(is_collision, pa.scalar(None, normalized.type), normalized)

    def tokenize_texts(self, texts: pa.Array, directory: Path) -> TokenizedTexts:
        """Normalize and tokenize texts. `directory` contains the `required_files`."""
        tokenizer = self.tokenizer or "whitespace"
        if tokenizer in TOKENIZERS:
            chunks, text_indices = split_at_whitespace(texts)
            chunks = pa.DictionaryArray.from_arrays(
                chunks.indices, self.normalize_texts(chunks.dictionary)
            )
            tokens, text_indices = tokenize_chunks(
                chunks, text_indices, tokenizer, self.uses_unicode_word_boundaries
            )
        else:
            path = str(directory / tokenizer)
            tokens, text_indices = run_trained_tokenizer(self.normalize_texts(texts), path)

        codes = tokens.indices.to_numpy().view(np.uint32)
        words = tokens.dictionary, codes, text_indices.to_numpy()
        return join_phrases(words, directory) if self.has_phrases else words

    def tokenize_text(self, text: str) -> list[str]:
        """Like `tokenize_texts` for one text, without Arrow's overhead per call.

        It is valid only for a normalizer with a tokenizer and no `required_files`.
        """
        chunks = self._normalize_text(text).split()
        if self.tokenizer == "whitespace":
            return chunks
        return tokenize_chunk_list(chunks, str(self.tokenizer), self.uses_unicode_word_boundaries)

    def _normalize_text(self, text: str) -> str:
        if not self.normalizes_unicode:
            return text.lower()  # such a normalizer gets here only for full casing

        text = unicodedata.normalize("NFC", text)
        if self.casing != "full":
            return text
        # Python lowercases the Turkish capital İ to an i with a second, combining dot.
        return text.replace("İ", "i").lower()


def list_legacy_variants(keys: pa.Array) -> list[pa.Array]:
    """Return the forms that each key may have in a vocabulary without `canonicalizes_ids`."""
    canonical = pc.coalesce(_canonicalize_keys(keys)[0], keys)
    is_boolean = pc.is_in(canonical, pa.array(["true", "false"]))
    return [
        canonical,
        pc.replace_substring_regex(canonical, r"^(-?\d+)$", r"\1.0"),
        pc.if_else(is_boolean, pc.utf8_capitalize(canonical), canonical),
        pc.if_else(is_boolean, pc.utf8_upper(canonical), canonical),
    ]


def _are_decimal_comma_numbers(keys: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(keys, _DECIMAL_COMMA_NUMBER)).as_py())


def _canonicalize_keys(keys: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the canonical keys, null for NaN, and a mask of the floats that have lost digits."""
    is_rounded = np.zeros(len(keys), bool)
    utf8 = get_string_buffers(keys)[1].tobytes()
    if not any(byte in utf8 for byte in _VARIANT_BYTES):
        return keys, is_rounded
    is_variant = pc.match_substring_regex(keys, _VARIANT)
    if not pc.any(is_variant).as_py():
        return keys, is_rounded

    # Arrow handles the common variant, and Python the rest.
    is_integral = pc.match_substring_regex(keys, _INTEGRAL_FLOAT)
    keys = pc.replace_substring_regex(keys, _INTEGRAL_FLOAT, r"\1")
    keys = _map_where(keys, pc.and_not(is_variant, is_integral), _canonicalize_key)
    return keys, np.asarray(pc.equal(keys, "").fill_null(False))


def _canonicalize_key(key: str) -> str | None:
    """Convert a match of _VARIANT. The result is empty for a float that has lost digits."""
    if key in _LITERALS:
        return _LITERALS[key]
    if timestamp := re.fullmatch(_TIMESTAMP, key):
        return " ".join(timestamp.groups()).removesuffix(" 00:00:00")

    value = float(key)
    if abs(value) >= 2**53 or "E+" in key:  # a spreadsheet rounds whatever it writes with E+
        return ""
    return np.format_float_positional(value + 0, trim="-")  # adding 0 turns -0 into 0


def _map_where(texts: pa.Array, mask: pa.Array, convert: Callable[[str], str | None]) -> pa.Array:
    """Apply a Python function to the texts that `mask` selects."""
    mask = mask.fill_null(False)
    replacements = pa.array(map(convert, texts.filter(mask).to_pylist()), texts.type)
    return pc.replace_with_mask(texts, mask, replacements)
