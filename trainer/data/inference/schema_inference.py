"""Construction of a run's schema from its settings, a sample of its rows and the source run."""

import logging
from collections.abc import Iterator

import pyarrow as pa

from ....sharding.errors import UserError
from ...config.tabular import Feature, TabularData
from ...features.key_normalization import KeyNormalizer
from ...features.lists import are_bracketed
from ...features.schema import (
    CONSTANT,
    Head,
    IdFeature,
    KeyLists,
    NumberFeature,
    Schema,
    Table,
    VectorFeature,
)
from ...features.times import TIME_PARTS, infer_time_format
from ...features.tokenizers import choose_tokenizer
from ...features.values import infer_decimal_mark, is_list
from ..readers.base import normalize_column_name
from ..readers.rows import TableReader
from .column_kinds import infer_loss
from .column_selection import AnyFeature, ColumnSelection

log = logging.getLogger(__name__)

_TEXT_TABLE = "words"  # the default table of the columns in `data.text`
_TOKENIZER_SAMPLE_ROWS = 2000


def infer_schema(settings: TabularData, files: TableReader, source_schema: Schema | None) -> Schema:
    """Return the schema of `files`, without vocabulary sizes and fitted statistics.

    A column that `source_schema` has is encoded as it was there, unless `settings` differ.
    """
    selection = ColumnSelection(settings, files, source_schema)
    sample = selection.sample
    roles = settings.get_column_roles()

    features: list[AnyFeature] = []
    time_pattern = settings.time_format
    for column in selection.feature_columns:
        name = selection.get_feature_name(column)
        values = sample.read_values(column)
        feature_settings = selection.resolve_feature_settings(column, values)
        if feature_settings is None:
            continue

        if feature_settings.vector:
            features.append(VectorFeature(column=name, reading=feature_settings))
        elif feature_settings.time_parts:
            features += _create_time_features(name, feature_settings)
            time_pattern = time_pattern or infer_time_format(values)
        elif feature_settings.transform:
            features.append(NumberFeature(column=name, reading=feature_settings))
        else:
            is_text = column in selection.text_columns
            features.append(
                _create_id_feature(name, feature_settings, values, is_text, settings, source_schema)
            )
    features += _create_ngram_features(features, settings, files, source_schema)

    heads = []
    for name, requested_loss in roles.labels.items():
        column = files.resolve_column_name(name)
        loss = requested_loss or infer_loss(name, sample.read_values(column), source_schema)
        heads.append(Head(column=name, loss=loss))

    schema = _assemble_schema(settings, features, heads)
    schema.time = roles.time
    schema.time_format = time_pattern
    if roles.key_separator is not None:
        schema.key_lists = KeyLists(separator=roles.key_separator or None)
    number_samples = (
        sample.read_values(files.resolve_column_name(number.column)) for number in schema.numbers
    )
    schema.decimal = settings.decimal or infer_decimal_mark(number_samples)

    if selection.is_inferred:
        _log_inferred_features(schema, selection.candidate_columns)
    return schema


def _create_time_features(name: str, feature_settings: Feature) -> Iterator[IdFeature]:
    """Yield one feature for each requested part of a time, such as its hour."""
    for part in dict.fromkeys(feature_settings.time_parts):
        update = {"mapping": "identity", "size": TIME_PARTS[part]}
        yield IdFeature(
            column=name,
            part=part,
            table=f"{name}.{part}",
            is_list=False,
            reading=feature_settings.model_copy(update=update),
        )


def _create_id_feature(
    name: str,
    feature_settings: Feature,
    values: pa.Array,
    is_text: bool,
    settings: TabularData,
    source_schema: Schema | None,
) -> IdFeature:
    """Return the feature for a column of ids, of lists of ids, or of text.

    Args:
        name: The column's name in the schema.
        feature_settings: The column's resolved settings.
        values: A sample of the column.
        is_text: Whether `data.text` lists the column.
        settings: The run's data settings.
        source_schema: The schema of the source run, if any.
    """
    table = feature_settings.table or (_TEXT_TABLE if is_text else name)
    source_feature = _find_id_feature(source_schema, name)
    has_lists = is_list(values) or bool(feature_settings.separator) or are_bracketed(values)

    if feature_settings.tokenizer or (is_text and not has_lists):
        lowercase = feature_settings.lowercase or (is_text and settings.lowercase)
        source_normalizer = _find_text_normalizer(source_schema, source_feature, table)
        if source_normalizer:
            normalizer = source_normalizer.with_settings(feature_settings.tokenizer, lowercase)
        else:
            tokenizer = feature_settings.tokenizer or _infer_tokenizer(values)
            normalizer = KeyNormalizer.from_settings(tokenizer, lowercase)
    elif source_feature and feature_settings.mapping == "hash":
        # A hashed table stores no keys, so its rows cannot be converted to another normalizer.
        normalizer = source_feature.normalizer
    else:
        normalizer = KeyNormalizer.from_settings()

    if normalizer.tokenizer:
        has_lists = True
    elif source_feature and not source_feature.normalizer.tokenizer:
        has_lists = has_lists or source_feature.is_list
    return IdFeature(
        column=name, table=table, is_list=has_lists, reading=feature_settings, normalizer=normalizer
    )


def _find_id_feature(schema: Schema | None, name: str) -> IdFeature | None:
    features = schema.ids if schema else []
    return next(
        (
            feature
            for feature in features
            if normalize_column_name(feature.column) == normalize_column_name(name)
        ),
        None,
    )


def _find_text_normalizer(
    source_schema: Schema | None, source_feature: IdFeature | None, table: str
) -> KeyNormalizer | None:
    """Return the source run's tokenizing normalizer for the same column, or else for `table`."""
    if source_feature:
        return source_feature.normalizer if source_feature.normalizer.tokenizer else None

    normalizer = source_schema.get_text_normalizer(table) if source_schema else None
    # That another model's text was pre-tokenized does not imply that this column is.
    if normalizer and normalizer.tokenizer == "whitespace":
        return None
    return normalizer


def _infer_tokenizer(values: pa.Array) -> str:
    if pa.types.is_nested(values.type):
        return choose_tokenizer("")
    texts = values[:_TOKENIZER_SAMPLE_ROWS].drop_null().to_pylist()
    return choose_tokenizer("\n".join(str(text) for text in texts))


def _create_ngram_features(
    features: list[AnyFeature],
    settings: TabularData,
    files: TableReader,
    source_schema: Schema | None,
) -> list[IdFeature]:
    """Return the hashed n-gram features that `settings` request for the tokenized `features`."""
    text_features = [
        feature
        for feature in features
        if isinstance(feature, IdFeature) and feature.normalizer.tokenizer
    ]
    if not text_features:
        return []
    byte_count = sum(path.stat().st_size for path in files.paths)
    lengths_by_part = settings.get_ngram_lengths(byte_count)
    if not lengths_by_part:
        return []
    if source_schema and source_schema.keys:
        return _inherit_ngram_features(text_features, source_schema)

    ngram_settings = Feature(mapping="hash", size=settings.get_ngram_row_count(byte_count))
    updates = [
        {"part": part, "table": part, "ngrams": lengths, "reading": ngram_settings}
        for part, lengths in lengths_by_part.items()
    ]
    return [feature.model_copy(update=update) for feature in text_features for update in updates]


def _inherit_ngram_features(
    text_features: list[IdFeature], source_schema: Schema
) -> list[IdFeature]:
    """Return the source run's n-gram features for the columns that are still text."""
    text_by_name = {normalize_column_name(feature.column): feature for feature in text_features}
    ngram_features = []
    for source_feature in source_schema.ids:
        text_feature = text_by_name.get(normalize_column_name(source_feature.column))
        if source_feature.ngrams and text_feature:
            update = {"column": text_feature.column, "normalizer": text_feature.normalizer}
            ngram_features.append(source_feature.model_copy(update=update))
    return ngram_features


def _assemble_schema(
    settings: TabularData, features: list[AnyFeature], heads: list[Head]
) -> Schema:
    ids = [feature for feature in features if isinstance(feature, IdFeature)]
    numbers = [feature for feature in features if isinstance(feature, NumberFeature)]
    vectors = [feature for feature in features if isinstance(feature, VectorFeature)]
    tables = _create_tables(ids, numbers)

    if not ids and not vectors:
        raise UserError("There is no column of ids to embed. List some in data.categorical.")
    if not ids:
        # The trainer needs a table. One with a single row is equivalent to a bias.
        constant_feature = IdFeature(
            column=vectors[0].column,
            part=CONSTANT,
            table=CONSTANT,
            is_list=False,
            reading=Feature(mapping="hash", size=1),
        )
        ids = [constant_feature]
        tables[CONSTANT] = Table(mapping="hash", size=1)

    roles = settings.get_column_roles()
    return Schema(
        heads=heads,
        weight=roles.weight,
        user=roles.user,
        keys=roles.keys,
        ids=ids,
        numbers=numbers,
        vectors=vectors,
        tables=tables,
        normalizer=KeyNormalizer.from_settings(),
    )


def _create_tables(ids: list[IdFeature], numbers: list[NumberFeature]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for feature in ids:
        table = Table(mapping=feature.reading.mapping, size=feature.reading.size or 0)
        shared_table = tables.setdefault(feature.table, table)
        if shared_table != table:
            raise UserError(
                f"The features of the table {feature.table!r} differ in mapping or size: "
                f"{feature.column!r} has mapping={table.mapping}, size={table.size or None}, but "
                f"another has mapping={shared_table.mapping}, size={shared_table.size or None}."
            )

    for number in numbers:
        if number.is_bucketed:
            if number.column in tables:
                raise UserError(f"{number.column!r} names both a numeric column and a table.")
            tables[number.column] = Table(mapping="buckets")
    return tables


def _log_inferred_features(schema: Schema, candidate_columns: list[str]) -> None:
    log.info("Inferred data.categorical=[%s]", ",".join(feature.name for feature in schema.ids))
    log.info("Inferred data.numeric=[%s]", ",".join(number.column for number in schema.numbers))
    for feature in schema.ids:
        if feature.reading.separator:
            log.info("Splitting %s at %r", feature.column, feature.reading.separator)
    for vector in schema.vectors:
        log.info("Reading %s as vectors of %d numbers", vector.column, vector.width)

    used_names = {normalize_column_name(column) for column in schema.columns}
    candidate_names = [normalize_column_name(column) for column in candidate_columns]
    unused_names = [name for name in candidate_names if name not in used_names]
    if unused_names:
        log.info("Not using %s", ", ".join(unused_names))
