"""How a model makes a word's vector from table rows, which a warm start must invert."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


class VectorComposition:
    """In this base class, a word's vector is its row of the table `words`.

    Args:
        auxiliary_tables: Other tables that contribute to a word's vector.
        signature: Two models can exchange these tables row by row only if it is equal.
    """

    table = "words"

    def __init__(self, auxiliary_tables: Sequence[str] = (), signature: object = None) -> None:
        self.auxiliary_tables = auxiliary_tables
        self.signature = signature

    def compute_rows(self, keys: pa.Array, vectors: np.ndarray) -> np.ndarray:
        """Return the rows of `table` that give these [keys, dim] `vectors`.

        The auxiliary tables are assumed to be zero.
        """
        return vectors

    def get_initial_output_rows(self, sample: np.ndarray) -> dict[str, np.ndarray]:
        """Return the [dim] row with which to fill each output table that has no source.

        Args:
            sample: [words, dim], a sample of the vectors that `table` starts from.
        """
        return {}
