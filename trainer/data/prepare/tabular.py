"""Preparation of tabular data: rows of features, with the targets that the model predicts."""

import logging
from collections.abc import Sequence
from functools import partial

from ...arrays import map_arrays
from ...config.tabular import TabularData
from ...features.feature_set import FeatureSet
from ...features.schema import IdFeature, Schema
from ..inference.schema_inference import infer_schema
from ..parallel.chunk import Chunk
from ..prepared import DataSummary, PreparationContext, SourceVocabulary, StartMode
from ..readers.bad_rows import BadRowCounter
from ..readers.base import normalize_column_name
from ..readers.rows import TableReader
from ..vocabulary.id_statistics import EvictionPolicy
from ..vocabulary.table_update import VocabularyRules
from .data_time import find_latest_time
from .fitting import fit_schema
from .id_counts import count_ids
from .rows import check_rows, get_coded_tables, stage_rows
from .splitting import create_split_assigner
from .writer import ChunkWriter, SplitAssigner, assign_whole_chunk

log = logging.getLogger(__name__)


def prepare_tabular(settings: TabularData, context: PreparationContext) -> DataSummary:
    """Write the vocabularies, and the arrays of each split. This is a collective call."""
    expected_columns = [
        *settings.get_column_roles().required_columns,
        *(settings.categorical or []),
        *(settings.numeric or []),
    ]
    train_files = TableReader(context.files["train"], settings, expected_columns)
    schema = _choose_schema(context, settings, train_files)
    attachments = context.copy_normalizer_files(feature.normalizer for feature in schema.ids)
    features = FeatureSet(schema, context.directory, {})

    # Encode the raw files into chunks.
    time_column = settings.time if settings.expire_after else None
    chunks, assign_splits = _stage_splits(context, settings, train_files, features, time_column)
    writer = ChunkWriter(context, chunks, get_coded_tables(features), assign_splits)
    _check_splits(context, settings, schema, writer)
    timed_chunks = [chunk for chunk in chunks if chunk.split == "train"] if time_column else []
    latest_time = find_latest_time(context, settings, timed_chunks)

    # Build the vocabularies, and write the arrays with their ids.
    feature_tables = [
        name for name, table in schema.tables.items() if table.mapping == "vocabulary"
    ]
    key_files = {
        table: f"keys-{index}.safetensors"
        for index, table in enumerate([*feature_tables, *schema.keys])
    }
    rules = {
        table: _create_vocabulary_rules(context, settings, schema, chunks, table, file_name)
        for table, file_name in key_files.items()
    }
    vocabularies = writer.build_vocabularies(rules, latest_time) if rules else None
    writer.write_arrays(vocabularies)
    for table in feature_tables:
        assert vocabularies
        schema.tables[table].size = vocabularies.sizes[table]

    # Compute the statistics of the training split.
    train_arrays = map_arrays(context.directory / "train")
    fit_schema(context, settings, schema, train_arrays)
    log.info(
        "Rows: %s", ", ".join(f"{count:,} {split}" for split, count in writer.row_counts.items())
    )
    count_ids(context, schema, list(schema.tables))
    schema.unknown_shares = features.compute_unknown_fractions(train_arrays, context.communicator)

    return DataSummary(
        examples=writer.row_counts,
        key_files=key_files,
        features=schema,
        attachments=attachments,
        time=latest_time,
        changes=vocabularies.changes if vocabularies else {},
    )


def _choose_schema(
    context: PreparationContext, settings: TabularData, train_files: TableReader
) -> Schema:
    """A run that continues its own state retains its schema. Any other run infers one."""
    source_schema = context.source.summary.features if context.source else None
    if source_schema and context.mode in (StartMode.RESUME, StartMode.INCREMENT):
        return source_schema.model_copy(deep=True)
    return context.communicator.run_on_rank_zero(
        lambda: infer_schema(settings, train_files, source_schema)
    )


def _stage_splits(
    context: PreparationContext,
    settings: TabularData,
    train_files: TableReader,
    features: FeatureSet,
    time_column: str | None,
) -> tuple[list[Chunk], SplitAssigner]:
    """Stage the training and validation files. Return the chunks, and how to split their rows."""
    bad_rows = BadRowCounter(settings.max_bad_rows)
    chunks = stage_rows(
        context,
        "train",
        train_files,
        features,
        bad_rows,
        settings.row_split,
        event_time_column=time_column,
    )

    assign_splits: SplitAssigner = assign_whole_chunk
    if settings.row_split:
        assign_splits = create_split_assigner(context, settings.row_split, chunks)

    if "valid" in context.files:
        validation_files = TableReader(context.files["valid"], settings, features.schema.columns)
        chunks += stage_rows(context, "valid", validation_files, features, bad_rows)
    bad_rows.log_skipped_rows()
    return chunks, assign_splits


def _check_splits(
    context: PreparationContext, settings: TabularData, schema: Schema, writer: ChunkWriter
) -> None:
    splits = ["train", "valid"] if settings.row_split else list(context.files)
    hint = " Check data.split." if settings.row_split and writer.row_counts.total() else ""
    is_later_increment = settings.incremental and context.increment > 1
    for split in splits:
        first_file = context.files.get(split, context.files["train"])[0]
        allows_one_class = split == "train" and is_later_increment
        check_rows(writer, split, first_file, schema, hint, allows_one_class=allows_one_class)


def _create_vocabulary_rules(
    context: PreparationContext,
    settings: TabularData,
    schema: Schema,
    chunks: Sequence[Chunk],
    table: str,
    file_name: str,
) -> VocabularyRules:
    """Return the rules for the vocabulary of a feature table, of users or items, or of classes."""
    key_column = schema.keys.get(table)
    features = [
        feature for feature in schema.ids if feature.table == table or feature.column == key_column
    ]
    eviction = _create_eviction_policy(settings, features)

    if key_column is None:
        min_counts = filter(None, (feature.reading.min_count for feature in features))
        min_count = min(min_counts, default=settings.min_count)
        source = context.open_source_vocabulary(table, features[0].normalizer)
        return VocabularyRules(file_name, min_count, source, eviction)

    source = context.open_source_vocabulary(table, schema.normalizer)
    if settings.get_column_roles().features:
        # Every row needs an id for its user and for its item.
        eviction = eviction._replace(retains_current_keys=True)
        return VocabularyRules(file_name, min_count=1, source=source, eviction=eviction)

    # Classes are never evicted. Data that has none of the source's classes is for another task.
    if source and not settings.incremental:
        shares_classes = any(context.map_tasks(partial(_has_source_key, source, table), chunks))
        if not shares_classes:
            source = None
    return VocabularyRules(file_name, min_count=1, source=source, eviction=EvictionPolicy())


def _create_eviction_policy(settings: TabularData, features: list[IdFeature]) -> EvictionPolicy:
    """The smallest `max_ids` that is set for any of `features` overrides `data.max_ids`."""
    columns = {normalize_column_name(feature.column) for feature in features}
    feature_limits = [
        feature_settings.max_ids
        for column, feature_settings in settings.features.items()
        if normalize_column_name(column) in columns and feature_settings.max_ids
    ]
    policy = EvictionPolicy.from_settings(settings)
    return policy._replace(max_ids=min(feature_limits, default=policy.max_ids))


def _has_source_key(source: SourceVocabulary, table: str, chunk: Chunk) -> bool:
    if table not in chunk.key_counts:
        return False
    ids = source.vocabulary.lookup_ids(chunk.read_keys(table).drop_null())
    return bool((ids < source.vocabulary.size).any())
