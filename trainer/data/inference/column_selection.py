"""The selection of the columns that become features, and of the settings for each."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from ....sharding.errors import UserError
from ...config.tabular import Feature, TabularData
from ...features.schema import IdFeature, NumberFeature, Schema, VectorFeature
from ...features.values import BadValuesError, read_labels
from ..readers.base import normalize_column_name
from ..readers.files import parse_hive_partitions
from ..readers.rows import RowBatch, TableReader
from .column_kinds import infer_feature, infer_vector_feature

AnyFeature = IdFeature | NumberFeature | VectorFeature

_MAX_SAMPLE_ROWS = 50_000
# Feature settings that apply to any kind of column, and so do not replace inference.
_KIND_NEUTRAL_SETTINGS = {"dim", "max_ids"}


class RowSample:
    """Rows from several files, which may give the same column different types."""

    def __init__(self, batches: Sequence[RowBatch], label_column: str | None) -> None:
        stride = sum(len(rows) for rows in batches) // _MAX_SAMPLE_ROWS + 1
        self._batches = [rows.filter_rows(rows.row_indices % stride == 0) for rows in batches]
        self._label_column = label_column

    def read_values(self, column: str) -> pa.Array:
        return pa.concat_arrays([rows.columns[column] for rows in self._select_batches(column)])

    def read_row_labels(self, column: str) -> np.ndarray | None:
        """Return the boolean labels of the rows of `read_values(column)`, if there are labels."""
        if not self._label_column:
            return None
        batches = self._select_batches(column)
        return np.concatenate([_parse_labels(rows.columns[self._label_column]) for rows in batches])

    def _select_batches(self, column: str) -> list[RowBatch]:
        """Return the batches in which `column` has the type of its first non-null values."""
        nonempty = [rows for rows in self._batches if rows.columns[column].null_count < len(rows)]
        batches = nonempty or self._batches
        data_type = batches[0].columns[column].type
        return [rows for rows in batches if rows.columns[column].type == data_type]


class ColumnSelection:
    """Decides which columns are features, and how each is encoded.

    A `column` here is a name as the files spell it, which may differ from the user's spelling.

    Attributes:
        is_inferred: Whether the settings list no feature columns, so that all are candidates.
        candidate_columns: If `is_inferred`, the columns that have no other role.
        feature_columns: The columns to encode, with those of the source run first.
        text_columns: The columns of `data.text`.
        sample: A sample of the target and feature columns.
    """

    def __init__(
        self, settings: TabularData, files: TableReader, source_schema: Schema | None
    ) -> None:
        self._settings = settings
        self._files = files
        roles = settings.get_column_roles()
        role_features = roles.features or []
        typed_names = [*(settings.categorical or []), *(settings.numeric or [])]
        self.is_inferred = (
            settings.categorical is None and settings.numeric is None and roles.features is None
        )

        feature_names = [*settings.features, *typed_names, *roles.texts, *role_features]
        self._user_names = {files.resolve_column_name(name): name for name in feature_names}
        self._user_settings = {
            files.resolve_column_name(name): feature_settings
            for name, feature_settings in settings.features.items()
        }
        self._numeric_columns = set(self._find_columns(settings.numeric or []))
        # The columns whose kind follows from the setting that lists them.
        self._typed_columns = set(
            self._find_columns([*typed_names, *roles.texts, *roles.keys.values()])
        )
        self.text_columns = set(self._find_columns(roles.texts))
        self._source_features = _index_features(source_schema)

        target_names = [
            name for name in [*roles.labels, *roles.keys.values()] if name not in role_features
        ]
        self._check_names(target_names, typed_names)

        self.candidate_columns: list[str] = []
        if self.is_inferred:
            self.candidate_columns = self._list_candidate_columns(target_names)
            columns = self._filter_for_warm_start(self.candidate_columns)
        else:
            columns = list(dict.fromkeys([*self._find_columns(typed_names), *self._user_names]))
        self.feature_columns = self._sort_by_source_order(columns)

        label_columns = self._find_columns(roles.labels)
        batches = files.read_samples([*self._find_columns(target_names), *columns])
        self.sample = RowSample(batches, label_columns[0] if label_columns else None)

    def get_feature_name(self, column: str) -> str:
        """Return the user's name for `column`, else the source run's, else its normalized name.

        The normalized name does not change when another tool saves the file again.
        """
        if column in self._user_names:
            return self._user_names[column]
        source_feature = self._source_features.get(normalize_column_name(column))
        return source_feature.column if source_feature else normalize_column_name(column)

    def resolve_feature_settings(self, column: str, values: pa.Array) -> Feature | None:
        """Return the settings for `column`, whose sample is `values`, or None if it is unusable.

        In order of precedence, they come from the user, the file format, the source run, and
        inference from the sample.
        """
        preset = self._files.first_reader.get_feature_preset(column)
        if column not in self._typed_columns and column not in self._user_settings:
            return preset or self._inherit_or_infer(column, values)

        feature_settings = self._apply_user_settings(column, values, preset)
        source_feature = self._source_features.get(normalize_column_name(column))
        if source_feature and column not in self._user_settings:
            is_numeric = feature_settings.transform or source_feature.reading.transform
            if not is_numeric:
                return source_feature.reading
        return feature_settings

    def _apply_user_settings(
        self, column: str, values: pa.Array, preset: Feature | None
    ) -> Feature:
        """Return the settings for a column that the user has listed or configured."""
        overrides = self._user_settings.get(column, Feature()).model_dump(exclude_defaults=True)
        base_settings = preset

        is_scalar = column in self._numeric_columns and "vector" not in overrides
        if is_scalar:
            vector_settings = self._inherit_or_infer_vector(column, values)
            if vector_settings is not None:
                base_settings = vector_settings
                is_scalar = False
        if is_scalar or "buckets" in overrides:
            base_transform = base_settings.transform if base_settings else None
            overrides.setdefault("transform", base_transform or self._settings.transform)

        has_explicit_kind = column in self.text_columns or overrides.keys() - _KIND_NEUTRAL_SETTINGS
        if base_settings is None and not has_explicit_kind:
            if self.is_inferred and column not in self._typed_columns:
                base_settings = self._inherit_or_infer(column, values)
            else:
                base_settings = self._inherit_or_infer_vector(column, values)
        return (base_settings or Feature()).model_copy(update=overrides)

    def _inherit_or_infer(self, column: str, values: pa.Array) -> Feature | None:
        source_feature = self._source_features.get(normalize_column_name(column))
        if source_feature:
            return source_feature.reading
        return infer_feature(column, values, self.sample.read_row_labels(column), self._settings)

    def _inherit_or_infer_vector(self, column: str, values: pa.Array) -> Feature | None:
        source_feature = self._source_features.get(normalize_column_name(column))
        if isinstance(source_feature, VectorFeature):
            return source_feature.reading
        return infer_vector_feature(values)

    def _find_columns(self, names: Iterable[str]) -> list[str]:
        return [self._files.resolve_column_name(name) for name in names]

    def _check_names(self, target_names: list[str], typed_names: list[str]) -> None:
        for name in target_names:
            if self._files.resolve_column_name(name) in self._user_names:
                raise UserError(f"The label {name!r} cannot also be a feature.")

        seen_columns = set()
        for column in self._find_columns(typed_names):
            if column in seen_columns:
                raise UserError(
                    f"The column {column!r} is listed twice in data.categorical and data.numeric."
                )
            seen_columns.add(column)

    def _list_candidate_columns(self, target_names: list[str]) -> list[str]:
        """Return the named columns that are configured as features, or have no other role."""
        settings = self._settings
        reserved_names = [
            *target_names,
            settings.get_column_roles().weight,
            *(feature_settings.weights for feature_settings in self._user_settings.values()),
            settings.time,
            settings.split.time if settings.split else None,
            *settings.ignore,
        ]
        excluded_columns = {"", *self._find_columns(name for name in reserved_names if name)}
        return [
            column
            for column in _list_file_columns(self._files)
            if column in self._user_names or column not in excluded_columns
        ]

    def _filter_for_warm_start(self, columns: list[str]) -> list[str]:
        """If `columns` include all of the source run's, drop the others unless they are configured.

        An additional feature changes the input width, so the dense layers could not be reused.
        """
        source_names = self._source_features.keys()
        if not source_names or not source_names <= {
            normalize_column_name(column) for column in columns
        }:
            return columns
        retained_names = source_names | {
            normalize_column_name(column) for column in self._user_names
        }
        return [column for column in columns if normalize_column_name(column) in retained_names]

    def _sort_by_source_order(self, columns: list[str]) -> list[str]:
        indices = {name: index for index, name in enumerate(self._source_features)}
        return sorted(
            columns, key=lambda column: indices.get(normalize_column_name(column), len(indices))
        )


def _index_features(schema: Schema | None) -> dict[str, AnyFeature]:
    """Return the first feature of each column, by normalized column name."""
    if schema is None:
        return {}

    features: list[AnyFeature] = [*schema.ids, *schema.numbers, *schema.vectors]
    feature_by_name: dict[str, AnyFeature] = {}
    for feature in features:
        feature_by_name.setdefault(normalize_column_name(feature.column), feature)
    return feature_by_name


def _list_file_columns(files: TableReader) -> list[str]:
    """Return all columns, except Hive partitions that have one value, such as `lr=0.1/`."""
    partitions = [parse_hive_partitions(path) for path in files.paths]
    constant_names = {
        name
        for name, value in partitions[0].items()
        if all(partition.get(name) == value for partition in partitions)
    }
    return [
        name
        for name in files.paths_by_column
        if name not in constant_names or name in files.first_reader.columns
    ]


def _parse_labels(column: pa.Array) -> np.ndarray:
    """Return a mask of the positive labels. Malformed ones are negative; staging reports them."""
    try:
        return read_labels(column) > 0
    except BadValuesError as error:
        is_valid = ~error.is_bad
        labels = np.zeros(len(column), bool)
        if is_valid.any():
            labels[is_valid] = read_labels(column.filter(is_valid)) > 0
        return labels
