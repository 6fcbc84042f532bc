"""Preparing small datasets without training, and decoding the prepared arrays."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from shardvec.trainer.config.tabular import FileSettings
from shardvec.trainer.data.readers.bad_rows import BadRowCounter
from shardvec.trainer.data.readers.files import find_files
from shardvec.trainer.data.readers.rows import TableReader
from shardvec.trainer.data.readers.spans import Span
from shardvec.trainer.features.key_files import read_keys
from shardvec.trainer.ids import ID_MASK, LINE_START_FLAG
from shardvec.trainer.models.registry import load_model

# What `decode_columns` returns for an id that is not in the vocabulary.
UNKNOWN_KEY = "?"

# A well-formed click log, its values by column, and the overrides that declare its features.
CLICK_CSV = (
    "click,user_id,price\n1,007,1.5\n0,7,1234.25\n0,18446744073709551615,\n1,Łódź,-3\n0,,2\n"
)
CLICK_COLUMNS = {
    "click": [1, 0, 0, 1, 0],
    "user_id": ["007", "7", "18446744073709551615", "Łódź", None],
    "price": [1.5, 1234.25, None, -3, 2],
}
CLICK_FEATURES = ["data.categorical=user_id", "data.numeric=price"]

# A corpus with an empty line, and the words of its other lines.
CORPUS_TEXT = "b a é b\n\nb a\n"
CORPUS_LINES = [["b", "a", "é", "b"], ["b", "a"]]

# Under `use_small_limits`, a log of this many rows is divided into many parts.
MULTIPART_ROW_COUNT = 2500


def write_input(path, contents):
    """Write text as UTF-8 without newline translation, bytes unchanged, or a table as Parquet."""
    if isinstance(contents, pa.Table):
        pq.write_table(contents, path)
    elif isinstance(contents, str):
        path.write_bytes(contents.encode())
    else:
        path.write_bytes(contents)
    return path


def format_json_lines(columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def format_csv(table):
    """Return the bytes that Arrow's CSV writer produces for `table`."""
    sink = pa.BufferOutputStream()
    pa.csv.write_csv(table, sink)
    return sink.getvalue().to_pybytes()


def read_rows(path, columns, **file_settings):
    """Return the cells of `columns`, as one list for each row of the files that `path` matches."""
    settings = FileSettings(train=path, **file_settings)
    reader = TableReader(find_files([path], "data.train"), settings, columns)
    part = tuple(Span(file_path) for file_path in reader.paths)

    rows = []
    for batch in reader.read_part(part, columns, [], BadRowCounter(settings.max_bad_rows)):
        records = pa.table(dict(batch.columns)).to_pylist()
        rows.extend(list(record.values()) for record in records)
    return rows


def prepare_click_files(pattern, *overrides):
    """Prepare the files that `pattern` matches for a click model whose label is `click`."""
    return _prepare_files("dcnv2", pattern, "data.label=click", *overrides)


def prepare_click_log(directory, contents, *overrides, file_name=None):
    """Write `contents` with `write_input`, and prepare the file for a click model.

    The default `file_name` is log.parquet for an Arrow table, and log.csv otherwise.
    """
    if file_name is None:
        file_name = "log.parquet" if isinstance(contents, pa.Table) else "log.csv"
    return prepare_click_files(write_input(directory / file_name, contents), *overrides)


def prepare_corpus_files(pattern, *overrides):
    """Prepare the files that `pattern` matches for a word model."""
    return _prepare_files("sgns", pattern, *overrides)


def prepare_corpus(directory, contents, *overrides, file_name="text"):
    """Write `contents` with `write_input`, and prepare the file for a word model."""
    return prepare_corpus_files(write_input(directory / file_name, contents), *overrides)


def generate_multipart_table():
    """Return a click log with skewed and missing users, lists, and dates in ascending order."""
    rng = np.random.default_rng(0)
    row_count = MULTIPART_ROW_COUNT
    labels = rng.integers(2, size=row_count)
    user_ids = (900 ** rng.random(row_count)).astype(int)
    tag_lists = [rng.integers(40, size=index % 4) for index in range(row_count)]
    return pa.table(
        {
            "y": labels,
            "user": [f"é{user_id}" if user_id % 50 else None for user_id in user_ids],
            "tags": ["|".join(f"t{tag}" for tag in tags) for tags in tag_lists],
            "price": rng.random(row_count).round(3),
            "day": [f"{1 + index * 28 // row_count:02}.01.2024" for index in range(row_count)],
        }
    )


def prepare_multipart_log(path, run_dir, *overrides):
    """Prepare a file that has the columns of `generate_multipart_table`, on three threads."""
    base_overrides = [
        f"data.train={path}",
        f"run_dir={run_dir}",
        "data.label=y",
        "data.numeric=[price]",
        "data.categorical=[user,tags]",
        "data.features.tags.separator=|",
        "train.threads=3",
    ]
    return load_model("dcnv2", [*base_overrides, *overrides]).load_or_prepare_data()


def decode_columns(dataset, split="train"):
    """Return a click model's prepared rows by column, with the labels under `click`.

    A missing value is None, and an id that is not in the vocabulary is `UNKNOWN_KEY`.
    """
    schema = dataset.summary.features
    arrays = dataset.map_split_arrays(split)
    columns = {"click": arrays["label"].tolist()}

    for index, feature in enumerate(schema.ids):
        vocabulary = read_keys(dataset.get_key_file(feature.table)).to_pylist()
        keys = np.array([*vocabulary, UNKNOWN_KEY, None], object)[arrays[f"id{index}"]]
        if feature.is_list:
            key_lists = np.split(keys, arrays[f"id{index}-ends"][:-1])
            columns[feature.column] = [key_list.tolist() for key_list in key_lists]
        else:
            columns[feature.column] = keys.tolist()

    for index, feature in enumerate(schema.numbers):
        values = arrays[f"number{index}"]
        columns[feature.column] = [None if math.isnan(value) else value for value in values]

    return columns


def read_words(dataset):
    """Return a word model's vocabulary, in id order."""
    return read_keys(dataset.get_key_file("words")).to_pylist()


def decode_lines(dataset):
    """Return the words of each prepared line. A word that is not in the vocabulary is None."""
    words = [*read_words(dataset), None]
    tokens = dataset.map_split_arrays("train")["tokens"]
    line_starts = np.flatnonzero(tokens & LINE_START_FLAG)
    lines = np.split(tokens, line_starts)[1:]
    return [[words[word_id] for word_id in line & ID_MASK] for line in lines]


def _prepare_files(model_kind, pattern, *overrides):
    # File discovery skips names that start with an underscore, so the run is never read as input.
    run_dir = pattern.parent / "_run"
    base_overrides = [f"data.train={pattern}", f"run_dir={run_dir}", "data.min_count=1"]
    return load_model(model_kind, [*base_overrides, *overrides]).load_or_prepare_data()
