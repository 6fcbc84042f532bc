"""Predictors, which turn a served model's outputs into its best classes or items."""

from collections.abc import Iterator

import numpy as np

from ...sharding.checkpoint.tensor_file import map_tensors
from ...sharding.errors import UserError
from ..data.readers.base import normalize_column_name
from ..features.cold_start import build_cold_start_queries, find_featureless_rows
from ..features.request_encoder import EncodedRequest
from ..features.schema import IdArrays, IdFeature
from ..search.exact_index import ExactIndex
from ..search.selection import select_top_indices
from .catalog import map_item_vectors
from .description import POPULARITY_FILE, RESULT_VOCABULARY, SEEN_ITEMS_FILE
from .model import ServedModel
from .requests import Request

ScoredKeys = list[tuple[str, float]]  # best first

_NO_ITEMS = np.empty(0, np.int64)


class Predictor:
    """The predictor of a click model, which has only scores, and the base of all others."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.labels = model.description.labels

    def find_top(self, request: Request, count: int) -> Iterator[ScoredKeys]:
        """Yield up to `count` results for each row."""
        raise UserError(
            "A click model has no `top`: it has no list of results. Pass the candidates to `score`."
        )


class ClassPredictor(Predictor):
    """Ranks a classifier's classes by their probabilities."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        classes = model.stored.open_vocabulary(RESULT_VOCABULARY)
        self.labels = classes.lookup_keys(np.arange(classes.size)).to_pylist()

    def find_top(self, request: Request, count: int) -> Iterator[ScoredKeys]:
        for _, _, batch_scores in self.model.run_batches(request):
            for scores in batch_scores:
                class_ids = select_top_indices(scores, count).tolist()
                yield [(self.labels[class_id], float(scores[class_id])) for class_id in class_ids]


class Retriever(Predictor):
    """The base of the predictors that search a catalog with the network's output as the query."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        directory = model.stored.directory
        self._encoder = model.input_builder.encoder
        self._items = model.stored.open_vocabulary(RESULT_VOCABULARY)

        item_ids = np.arange(self._items.size)
        item_ids = item_ids[~self._items.is_vacant(item_ids)]
        popularity = (
            np.load(directory / POPULARITY_FILE) if (directory / POPULARITY_FILE).exists() else None
        )
        self._index = ExactIndex(map_item_vectors(directory), item_ids, popularity)

        # A sequence model that was trained on lists has no users.
        self._user_key = next(iter(model.schema.active_keys.values()), None)
        self._seen_tensors = map_tensors(directory / SEEN_ITEMS_FILE) if self._user_key else {}

    def _get_seen_items(self, user_id: int) -> np.ndarray:
        """Return the items that a user had in training: none for an unknown or missing user."""
        bounds = self._seen_tensors["seen-bounds"][user_id : user_id + 2]
        return self._seen_tensors["seen"][bounds[0] : bounds[-1]] if len(bounds) else _NO_ITEMS

    def _search_items(
        self, query: np.ndarray, count: int, seen_items: np.ndarray, popularity_weight: float = 0
    ) -> ScoredKeys:
        excluded_ids = seen_items if self.model.description.excludes_seen else _NO_ITEMS
        ids, scores = self._index.search(query, count, excluded_ids, popularity_weight)
        return list(zip(self._items.lookup_keys(ids).to_pylist(), scores.tolist(), strict=True))


class TwoTowerRetriever(Retriever):
    """The query is the output of the user's tower, subject to the cold-start rule."""

    def find_top(self, request: Request, count: int) -> Iterator[ScoredKeys]:
        assert self._user_key
        for batch, encoded, vectors in self.model.run_batches(request):
            user_ids = self._encoder.encode_keys(batch, self._user_key)
            queries = self._build_queries(vectors, user_ids, encoded)
            for query, user_id in zip(queries, user_ids.tolist(), strict=True):
                seen_items = self._get_seen_items(user_id)
                yield self._search_items(query[:-1], count, seen_items, float(query[-1]))

    def _build_queries(
        self, vectors: np.ndarray, user_ids: np.ndarray, encoded: EncodedRequest
    ) -> np.ndarray:
        """Return [rows, dim + 1]: each row's vector, and then the weight of popularity."""
        model = self.model
        user_key = self._user_key
        assert user_key
        is_new = user_ids >= model.features.id_maps[user_key.name].size

        is_featureless = np.zeros(len(user_ids), bool)  # it has no effect on known users
        if is_new.any():
            arrays = self._encoder.to_prepared_arrays(encoded)
            row_indices = np.arange(len(user_ids))
            is_featureless = find_featureless_rows(
                model.schema, arrays, row_indices, user_key.column
            )
        return build_cold_start_queries(
            vectors, is_new, is_featureless, model.description.popularity_weight
        )


class SequenceRetriever(Retriever):
    """The query encodes a sequence: the user's items from training, and then the request's."""

    def find_top(self, request: Request, count: int) -> Iterator[ScoredKeys]:
        model = self.model
        (feature,) = model.schema.active_ids

        for batch in request.split_rows(model.batch_size):
            sequences = self._build_sequences(batch, feature)
            ends = np.cumsum([len(sequence) for sequence in sequences])
            id_arrays = IdArrays(np.concatenate(sequences), ends, None)

            inputs = model.input_builder.allocate_inputs(batch.row_count)
            model.input_builder.fill_list_feature(feature, id_arrays, inputs)
            for query, sequence in zip(model.network(inputs), sequences, strict=True):
                yield self._search_items(query, count, sequence)

    def _build_sequences(self, batch: Request, feature: IdFeature) -> list[np.ndarray]:
        """Return each row's item ids. The request has the user column, the item column or both."""
        column_names = set(map(normalize_column_name, batch.column_names))

        sequences = [_NO_ITEMS] * batch.row_count
        if self._user_key and normalize_column_name(self._user_key.column) in column_names:
            user_ids = self._encoder.encode_keys(batch, self._user_key)
            sequences = [self._get_seen_items(user_id) for user_id in user_ids.tolist()]
            if normalize_column_name(feature.column) not in column_names:
                return sequences

        ids, ends, _ = self._encoder.encode_lists(batch, feature)
        assert ends is not None
        new_items = np.split(ids, ends[:-1])
        return [np.append(seen, new) for seen, new in zip(sequences, new_items, strict=True)]


# By `Description.results`.
PREDICTORS = {
    "scores": Predictor,
    "classes": ClassPredictor,
    "items": TwoTowerRetriever,
    "next items": SequenceRetriever,
}
