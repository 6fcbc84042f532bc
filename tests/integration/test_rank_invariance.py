"""Preparation, warm starts, scoring and exports give the same results on one and three ranks.

The three ranks run under `use_small_limits`, so the results are also independent of chunk sizes.
"""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests import stage_program
from tests.support import (
    ROOT,
    assert_same_state,
    create_torchrun_command,
    read_stored_state,
    run_command,
)

SCORED_KINDS = ["dcnv2", "two_tower", "sequence", "classifier"]
# Training with these overrides leaves the weights at their warm-start values.
NEGLIGIBLE_TRAINING = [
    "train.lr=1e-12",
    "train.dense_lr=1e-12",
    "train.epochs=1",
    "train.batch_size=999",
]


@dataclass(frozen=True)
class SourceRun:
    """A run that was trained on one rank, and is the input of the compared tasks."""

    run_dir: Path
    overrides: list[str]
    input_path: Path  # The rows that are scored, and on which a warm start trains.


@dataclass(frozen=True)
class TaskOutputs:
    directory: Path
    results: dict  # The tasks' return values, by task name.


def remove_override(overrides, key):
    return [override for override in overrides if not override.startswith(f"{key}=")]


def get_training_path(overrides):
    values = dict(override.split("=", 1) for override in overrides)
    return Path(values["data.train"])


@pytest.fixture(scope="module")
def word_overrides(word_model_overrides):
    # Without the shared cache, each run prepares its data itself.
    return [*remove_override(word_model_overrides, "data.cache"), "train.epochs=1"]


@pytest.fixture(scope="module")
def fasttext_run(train_model, word_overrides, tmp_path_factory) -> Path:
    run_dir = tmp_path_factory.mktemp("fasttext")
    return train_model("fasttext", run_dir, *word_overrides, "model.subwords.buckets=99")


@pytest.fixture(scope="module")
def dcnv2_run(train_model, click_overrides, click_log, tmp_path_factory) -> SourceRun:
    directory = tmp_path_factory.mktemp("dcnv2")
    overrides = [
        *click_overrides,
        "data.user=user",
        "data.weight=price",
        "data.numeric=[]",
        "data.min_count=1",
    ]
    # Some users of the input are unknown to the run.
    lines = click_log.read_text().splitlines(keepends=True)
    input_path = directory / "input.csv"
    input_path.write_text("".join(lines[:900]).replace("u1", "new1"))
    return SourceRun(train_model("dcnv2", directory / "run", *overrides), overrides, input_path)


@pytest.fixture(scope="module")
def two_tower_run(train_model, two_tower_overrides, tmp_path_factory) -> SourceRun:
    directory = tmp_path_factory.mktemp("two_tower")
    overrides = [
        *remove_override(two_tower_overrides, "data.split.valid"),
        "data.item_features=[genre,price]",
        "train.epochs=1",
    ]
    # Every second row has an unknown user and an unknown item.
    input_path = directory / "input.csv"
    input_path.write_text("user,item,genre,price\n" + "u1,7,g7,1\nnew,fresh,g1,2\n" * 40)
    return SourceRun(train_model("two_tower", directory / "run", *overrides), overrides, input_path)


@pytest.fixture(scope="module")
def sequence_run(train_model, sequence_overrides, tmp_path_factory) -> SourceRun:
    run_dir = tmp_path_factory.mktemp("sequence")
    train_model("sequence", run_dir, *sequence_overrides, "train.epochs=1")
    return SourceRun(run_dir, sequence_overrides, get_training_path(sequence_overrides))


@pytest.fixture(scope="module")
def classifier_run(train_model, tmp_path_factory) -> SourceRun:
    directory = tmp_path_factory.mktemp("classifier")
    input_path = directory / "texts.txt"
    lines = [f"__label__{index % 3} w{index % 7} x{index % 3}\n" for index in range(999)]
    input_path.write_text("".join(lines))
    overrides = [f"data.train={input_path}", "train.epochs=1"]
    run_dir = train_model("classifier", directory / "run", *overrides)
    return SourceRun(run_dir, overrides, input_path)


@dataclass(frozen=True)
class TaskFactory:
    """Creates the tasks for `stage_program`. Each method's outputs go under `directory`."""

    runs: dict[str, SourceRun]  # By the kinds in SCORED_KINDS.
    fasttext_run: Path
    word_overrides: list[str]
    single_text_path: Path  # Has fewer rows than there are ranks.

    def encode_all_tasks(self, directory):
        tasks = (
            self._create_preparation_tasks(directory)
            | self._create_warm_start_tasks(directory)
            | self._create_evaluation_tasks()
            | self._create_prediction_tasks(directory)
            | self._create_export_tasks(directory)
        )
        return stage_program.encode_tasks(tasks)

    def _create_preparation_tasks(self, directory):
        overrides_by_kind = {
            "sgns": self.word_overrides,
            "glove": self.word_overrides,
            "dcnv2": [*self.runs["dcnv2"].overrides, "data.split.valid=0.2"],
            "two_tower": [*self.runs["two_tower"].overrides, "data.split.valid=0.2"],
            "sequence": self.runs["sequence"].overrides,
        }
        tasks = {}
        for kind, overrides in overrides_by_kind.items():
            name = f"prepare-{kind}"
            tasks[name] = [
                stage_program.prepare_data,
                kind,
                *overrides,
                f"run_dir={directory / name}",
            ]
        return tasks

    def _create_warm_start_tasks(self, directory):
        overrides_by_kind = {}
        for kind in ("dcnv2", "two_tower"):
            run = self.runs[kind]
            overrides_by_kind[kind] = [
                *run.overrides,
                *NEGLIGIBLE_TRAINING,
                f"data.train={run.input_path}",
                f"warm_start.source={run.run_dir}",
            ]
        overrides_by_kind["sgns"] = [
            *self.word_overrides,
            "train.lr=1e-12",
            f"warm_start.source={self.fasttext_run}",
        ]

        tasks = {}
        for kind, overrides in overrides_by_kind.items():
            name = f"warm-start-{kind}"
            tasks[name] = [
                stage_program.train_model,
                kind,
                *overrides,
                f"run_dir={directory / name}",
            ]
        return tasks

    def _create_evaluation_tasks(self):
        return {
            f"evaluate-{kind}": [stage_program.evaluate_model, run.run_dir, run.input_path]
            for kind, run in self.runs.items()
        }

    def _create_prediction_tasks(self, directory):
        tasks = {}

        def add_task(name, run, input_path, with_vectors=False):
            arguments = [run.run_dir, input_path, directory / name, with_vectors]
            tasks[name] = [stage_program.write_predictions, *arguments]

        for kind, run in self.runs.items():
            add_task(f"{kind}.csv.gz", run, run.input_path)

        vector_input_paths = {
            "two_tower": get_training_path(self.runs["two_tower"].overrides),
            "sequence": self.runs["sequence"].input_path,
            "classifier": self.single_text_path,
        }
        for kind, input_path in vector_input_paths.items():
            add_task(f"{kind}.parquet", self.runs[kind], input_path, with_vectors=True)

        (directory / "partitioned.parquet").mkdir()
        add_task("partitioned.parquet", self.runs["dcnv2"], self.runs["dcnv2"].input_path)
        return tasks

    def _create_export_tasks(self, directory):
        # The format and the quantization for each output. None selects the default.
        word_exports = {
            "words.txt.gz": (None, None),
            "words.bin": ("word2vec-bin", None),
            "model.bin": (None, None),
            "words.npy": (None, "int8"),
            "words.faiss": (None, "fp16"),
            "words.parquet": (None, None),
            "projector": ("projector", None),
        }
        default_table = None
        tasks = {}
        for name, (format_name, quantize) in word_exports.items():
            arguments = [self.fasttext_run, directory / name, default_table, format_name, quantize]
            tasks[name] = [stage_program.export_table, *arguments]

        two_tower_run = self.runs["two_tower"].run_dir
        dcnv2_run = self.runs["dcnv2"].run_dir
        tasks["users"] = [
            stage_program.export_tower,
            two_tower_run,
            directory / "users.npy",
            "user",
        ]
        tasks["serving"] = [stage_program.export_serving, dcnv2_run, directory / "serving"]
        return tasks


@pytest.fixture(scope="module")
def task_factory(request, fasttext_run, word_overrides, tmp_path_factory) -> TaskFactory:
    runs = {kind: request.getfixturevalue(f"{kind}_run") for kind in SCORED_KINDS}
    single_text_path = tmp_path_factory.mktemp("single_text") / "text.txt"
    single_text_path.write_text("w1 x1\n")
    return TaskFactory(runs, fasttext_run, word_overrides, single_text_path)


@pytest.fixture(scope="module")
def one_rank(world, task_factory, tmp_path_factory) -> TaskOutputs:
    directory = tmp_path_factory.mktemp("one_rank")
    results = stage_program.run_tasks(world, task_factory.encode_all_tasks(directory))
    return TaskOutputs(directory, json.loads(results))


@pytest.fixture(scope="module")
def three_ranks(task_factory, tmp_path_factory) -> TaskOutputs:
    directory = tmp_path_factory.mktemp("three_ranks")
    tasks = task_factory.encode_all_tasks(directory)
    process = run_command(create_torchrun_command(3, "-m", stage_program.__name__, tasks), cwd=ROOT)
    return TaskOutputs(directory, json.loads(process.stdout))


@pytest.mark.parametrize("kind", ["sgns", "glove", "dcnv2", "two_tower", "sequence"])
def test_prepared_data_is_identical(one_rank, three_ranks, kind):
    name = f"prepare-{kind}"
    expected_summary = one_rank.results[name]

    # Only under the small limits are these vocabularies large enough to get an index.
    assert three_ranks.results[name] | {"indexes": []} == expected_summary
    for file_name in expected_summary["attachments"]:
        pattern = f"{name}/prepared/*/{file_name}"
        (expected_path,) = one_rank.directory.glob(pattern)
        (actual_path,) = three_ranks.directory.glob(pattern)
        assert actual_path.read_bytes() == expected_path.read_bytes(), file_name


def read_table_weights(run_dir):
    """Return the weights of every table except a word model's output table, `contexts`."""
    return {
        name: tensor
        for name, tensor in read_stored_state(run_dir).items()
        if name.endswith("/weight") and "contexts" not in name
    }


@pytest.mark.parametrize("kind", ["dcnv2", "two_tower", "sgns"])
def test_warm_start_gives_the_same_weights(one_rank, three_ranks, kind):
    expected_weights = read_table_weights(one_rank.directory / f"warm-start-{kind}")
    actual_weights = read_table_weights(three_ranks.directory / f"warm-start-{kind}")

    assert_same_state(actual_weights, expected_weights, tolerance=1e-5)


@pytest.mark.parametrize("kind", SCORED_KINDS)
def test_evaluation_gives_the_same_metrics(one_rank, three_ranks, kind):
    name = f"evaluate-{kind}"

    assert three_ranks.results[name] == pytest.approx(one_rank.results[name], abs=1e-6)


def read_columns(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    return pyarrow.csv.read_csv(path).to_pydict()


@pytest.mark.parametrize(
    "name",
    [
        "dcnv2.csv.gz",
        "two_tower.csv.gz",
        "sequence.csv.gz",
        "classifier.csv.gz",
        "two_tower.parquet",
        "sequence.parquet",
        "classifier.parquet",
        "partitioned.parquet",
        "words.parquet",
    ],
)
def test_tabular_output_has_the_same_rows_in_the_same_order(one_rank, three_ranks, name):
    expected_columns = read_columns(one_rank.directory / name)
    actual_columns = read_columns(three_ranks.directory / name)

    assert actual_columns.keys() == expected_columns.keys()
    for column, expected_values in expected_columns.items():
        if column in ("score", "vector"):
            np.testing.assert_allclose(actual_columns[column], expected_values, atol=1e-5)
        else:
            assert actual_columns[column] == expected_values


def test_output_directory_receives_one_file_per_rank(one_rank, three_ranks):
    assert len(list(one_rank.directory.glob("partitioned.parquet/*"))) == 1
    assert len(list(three_ranks.directory.glob("partitioned.parquet/*"))) == 3


@pytest.mark.parametrize(
    "name",
    [
        "words.bin",
        "model.bin",
        "words.npy",
        "words.scales.npy",
        "words.keys.json",
        "words.faiss",
        "users.keys.json",
    ],
)
def test_exported_file_is_identical(one_rank, three_ranks, name):
    assert (three_ranks.directory / name).read_bytes() == (one_rank.directory / name).read_bytes()


def test_exported_directories_are_identical(one_rank, three_ranks):
    expected_paths = list(one_rank.directory.glob("projector/*"))
    for suffix in ("npy", "safetensors", "json"):
        expected_paths += one_rank.directory.glob(f"serving/*.{suffix}")

    assert len(expected_paths) > 8
    for expected_path in expected_paths:
        actual_path = three_ranks.directory / expected_path.relative_to(one_rank.directory)
        assert actual_path.read_bytes() == expected_path.read_bytes(), actual_path


def test_compressed_export_has_identical_contents(one_rank, three_ranks):
    expected_text = gzip.decompress((one_rank.directory / "words.txt.gz").read_bytes())
    actual_text = gzip.decompress((three_ranks.directory / "words.txt.gz").read_bytes())

    assert actual_text == expected_text


def test_tower_export_has_the_same_vectors(one_rank, three_ranks):
    expected_vectors = np.load(one_rank.directory / "users.npy")
    actual_vectors = np.load(three_ranks.directory / "users.npy")

    np.testing.assert_allclose(actual_vectors, expected_vectors, atol=1e-6)


def test_quantized_export_reports_the_same_quality(one_rank, three_ranks):
    expected_metrics = one_rank.results["words.npy"]

    assert three_ranks.results["words.npy"] == pytest.approx(expected_metrics, abs=0.002)


def test_no_temporary_files_remain(three_ranks):
    assert not list(three_ranks.directory.glob(".*"))
