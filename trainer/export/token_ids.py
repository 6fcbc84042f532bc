"""A view of a run's vectors in which row i belongs to the tokenizer's token id i."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...sharding.errors import UserError
from ..features.tokenizers import TOKENIZER_FILE, get_token_keys
from .matrix import KeyedMatrix
from .vectors import CheckpointVectors

_MEAN_SAMPLE_ROWS = 1 << 16


class TokenIdMatrix(KeyedMatrix):
    """The vectors of a run that used a tokenizer.json, indexed by token id.

    The padding token's vector is zero. Tokens that did not occur in training get the mean vector,
    as does the unknown token. If the tokenizer has no padding token or no unknown token, a row is
    appended for it.

    Attributes:
        padding_index: The row of the padding token.
        unknown_index: The row of the unknown token.
    """

    def __init__(self, source: KeyedMatrix) -> None:
        if (
            not isinstance(source, CheckpointVectors)
            or TOKENIZER_FILE not in source.state.data.attachments
        ):
            raise UserError("--token-ids needs a run whose data.tokenizer was a tokenizer.json.")
        self._source = source
        self.dim = source.dim
        self.identity = source.identity

        tokenizer_path = source.checkpoint.path / TOKENIZER_FILE
        token_ids = _read_token_ids(tokenizer_path)
        tokens = get_token_keys(str(tokenizer_path), max(token_ids.values()) + 1)
        self.padding_index = _find_or_append_special_token("pad", token_ids, tokens)
        self.unknown_index = _find_or_append_special_token("unk", token_ids, tokens)
        self._tokens = pa.array(tokens, pa.large_string())
        self._source_ids = source.lookup_exact_keys(self._tokens)

        sample_ids = source.filter_occupied_ids(source.sample_ids(_MEAN_SAMPLE_ROWS))
        self._mean_vector = source.read_vectors(sample_ids).mean(0)

    def __len__(self) -> int:
        return len(self._tokens)

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self._tokens.take(ids)

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        source_ids = self._source_ids[ids]
        is_trained = source_ids < len(self._source)

        rows = np.tile(self._mean_vector, (len(ids), 1))
        rows[is_trained] = self._source.read_vectors(source_ids[is_trained])
        rows[ids == self.padding_index] = 0
        return rows


def _read_token_ids(tokenizer_path: Path) -> dict[str, int]:
    """Return the id of every token in a tokenizer.json."""
    tokenizer = json.loads(tokenizer_path.read_bytes())
    added_ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}

    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return added_ids | vocabulary
    # A unigram model lists (token, score) pairs in id order.
    return added_ids | {token: token_id for token_id, (token, _) in enumerate(vocabulary)}


def _find_or_append_special_token(name: str, token_ids: dict[str, int], tokens: list[str]) -> int:
    """Return the id of a token like <name>, [NAME] or <|name|>. Append it to `tokens` if absent."""
    pattern = re.compile(rf"[<\[]\|?{name}\|?[\]>]", re.IGNORECASE)
    for token, token_id in token_ids.items():
        if pattern.fullmatch(token):
            return token_id

    tokens.append(f"<{name}>")
    return len(tokens) - 1
