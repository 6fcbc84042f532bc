"""Scoring raw rows with a serving export. It needs ONNX Runtime, but neither torch nor TorchRec."""

import threading
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...sharding.errors import UserError
from .model import ServedModel
from .predictors import PREDICTORS, Retriever, ScoredKeys
from .requests import Request, Rows
from .stored import StoredModel


class Scorer:
    """A model from `shardvec export --format serving`. Its tables are memory-mapped, not loaded.

    Rows are dicts of raw values, a dict of columns, a DataFrame or an Arrow table. Any number of
    threads may use one `Scorer` at once.
    """

    def __init__(self, folder: str | PathLike[str], *, threads: int | None = None) -> None:
        """Open an export.

        Args:
            folder: The export's directory. A delta is opened together with its bases.
            threads: The number of threads that run each call's dense layers. Default: all cores.
        """
        self._thread_count = threads
        self._apply_lock = threading.Lock()
        self._load_state(StoredModel.from_directory(Path(folder)))

    def apply(self, delta: str | PathLike[str]) -> None:
        """Apply a delta atomically. Calls that are in progress finish with the previous state."""
        with self._apply_lock:
            self._load_state(self._predictor.model.stored.with_delta(Path(delta)))

    @property
    def identity(self) -> str:
        """The identity of the served state, which the next delta must name as its base."""
        return self._predictor.model.description.identity

    @property
    def labels(self) -> list[str]:
        """The label or class of each column that `score` returns."""
        return list(self._predictor.labels)

    def score(self, rows: Rows, context: Mapping[str, Any] | None = None) -> np.ndarray:
        """Score rows with a click model or a classifier.

        Args:
            rows: The raw feature values.
            context: Values that are the same in all rows, such as the user's. They are encoded
                only once.

        Returns:
            float32, [rows], or [rows, labels] if there are several labels.
        """
        predictor = self._predictor
        if isinstance(predictor, Retriever):
            raise UserError("A retrieval model has no `score`: it searches a catalog. Call `top`.")

        batches = [scores for _, _, scores in predictor.model.run_batches(Request(rows), context)]
        if len(batches) == 1:
            return batches[0]
        if batches:
            return np.concatenate(batches)
        label_count = len(predictor.labels)
        return np.empty((0, label_count) if label_count > 1 else 0, np.float32)

    def top(self, rows: Rows, count: int = 10) -> list[ScoredKeys]:
        """Find each row's best classes or items, by exact search.

        Returns:
            For each row, up to `count` pairs of a key and its score, best first.
        """
        if count < 1:
            raise UserError(f"count must be 1 or more; got {count}.")
        return list(self._predictor.find_top(Request(rows), count))

    def unknown_shares(self, rows: Rows) -> dict[str, float]:
        """For each column with a vocabulary, the fraction of the rows' ids that are not in it."""
        features = self._predictor.model.features
        request = Request(rows)
        if not request.row_count:
            return {}

        arrays: dict[str, np.ndarray] = {}
        for feature in features.schema.active_ids:
            arrays |= features.encode_request_column(request, feature.column)
        return features.compute_unknown_fractions(arrays)

    @property
    def training_unknown_shares(self) -> dict[str, float]:
        """`unknown_shares` of the training data, whose unknown ids were those too rare to keep."""
        return dict(self._predictor.model.schema.unknown_shares)

    def _load_state(self, stored: StoredModel) -> None:
        # All state is behind this one attribute, so that other threads see a complete state.
        model = ServedModel(stored, self._thread_count)
        self._predictor = PREDICTORS[stored.description.results](model)
