"""Training and scoring from Python.

Each call runs a `shardvec` command in a child process. The caller's signal handlers, threads and
GPU memory are therefore unaffected, and a notebook can start several ranks.
"""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardvec.embeddings import Embeddings
from shardvec.input_rows import SENTENCE_COLUMN, Rows, convert_to_table, store_table
from shardvec.launch.child_process import run_child_command
from shardvec.sharding.io.s3_path import resolve_path
from shardvec.trainer.config.base import Config
from shardvec.trainer.config.trees import flatten_tree
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory

type StrPath = str | PathLike[str]
type MetricsCallback = Callable[[dict[str, float], int], object]


class Run:
    """A run directory that has a checkpoint.

    Attributes:
        path: The absolute path of the directory.
        config: The run's settings, as nested dicts.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        self._directory = RunDirectory(self.path)
        state = self._directory.read_state()
        self.config: dict[str, Any] = state.config
        self._decimal_separator = state.config["data"].get("decimal") or state.data.features.decimal

    @property
    def summary(self) -> dict[str, Any] | None:
        """The contents of summary.json, or None until the run has finished."""
        path = self._directory.summary
        return json.loads(path.read_bytes()) if path.exists() else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl, oldest first."""
        return self._directory.read_metrics()

    def vectors(self, table: str | None = None) -> Embeddings:
        """Open the vectors of `table`, which is required if the model has several tables."""
        return Embeddings(self.path, table)

    def evaluate(self, rows: Rows | None = None, *, nproc: int = 1) -> dict[str, float]:
        """Return the model's metrics, as `shardvec evaluate` prints them.

        Args:
            rows: A file path or in-memory rows, as for `train`. None selects the validation data.
            nproc: The number of ranks.
        """
        with tempfile.TemporaryDirectory() as temporary_directory:
            arguments: list[StrPath] = ["evaluate", f"--nproc={nproc}", self.path]
            if rows is not None:
                arguments += self._prepare_input_arguments(rows, Path(temporary_directory))
            return run_child_command(arguments)

    def predict(
        self,
        rows: Rows,
        *,
        count: int | None = None,
        vectors: bool = False,
        tower: str | None = None,
        keep: Sequence[str] = (),
        nproc: int = 1,
    ) -> pa.Table:
        """Return the table that `shardvec predict` writes.

        Args:
            rows: A file path or in-memory rows, as for `train`.
            count: The number of items or classes to list for each row.
            vectors: Whether to return each row's vector instead.
            tower: "user" or "item", to return the vectors of that tower.
            keep: The name or names of input columns to copy to the output.
            nproc: The number of ranks.
        """
        options = [f"--nproc={nproc}"]
        if vectors:
            options.append("--vectors")
        if count:
            options.append(f"--count={count}")
        if tower:
            options.append(f"--tower={tower}")
        passthrough_columns = [keep] if isinstance(keep, str) else keep
        options += [f"--keep={name}" for name in passthrough_columns]

        with tempfile.TemporaryDirectory() as temporary_directory:
            input_arguments = self._prepare_input_arguments(rows, Path(temporary_directory))
            output_path = Path(temporary_directory, "results.parquet")
            run_child_command(["predict", *options, self.path, *input_arguments, output_path])
            return pq.read_table(output_path)

    def _prepare_input_arguments(self, rows: Rows, directory: Path) -> list[StrPath]:
        """Return the arguments that make a command read `rows`.

        In-memory rows are first written to a file in `directory`.
        """
        if isinstance(rows, str | PathLike):
            return [resolve_path(Path(rows))]

        path = directory / "rows.parquet"
        pq.write_table(convert_to_table(rows), path)
        # Numbers given as strings are parsed with the decimal separator of the training data.
        return [
            "--set=data.format=parquet",
            f"--set=data.decimal={self._decimal_separator or ''}",
            path,
        ]


def train(
    config: StrPath,
    settings: Mapping[str, Any],
    *,
    data: Rows | None = None,
    valid: Rows | None = None,
    on_metrics: MetricsCallback | None = None,
    nproc: int = 1,
) -> Run:
    """Train a model, or resume the run in its `run_dir`, as `shardvec train` does.

    Args:
        config: A YAML file, or the name of a shipped config such as "sgns".
        settings: Overrides of the config, with dotted keys or as nested dicts.
        data: The training rows: a file path, a DataFrame, an Arrow table, a dict of columns, a
            list of dicts, or sentences as strings or lists of words. In-memory rows are saved in
            `run_dir/inputs`.
        valid: The validation rows, in any of the same forms.
        on_metrics: Called as `on_metrics(metrics, step)` for each new record of metrics.
        nproc: The number of ranks.

    Raises:
        UserError: If the settings or the data are invalid, or training fails.
    """
    overrides = [
        f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"
        for key, value in flatten_tree(dict(settings)).items()
    ]
    rows_by_split = {
        split: rows for split, rows in [("train", data), ("valid", valid)] if rows is not None
    }

    # The config is needed to decide where in-memory rows are saved, so it gets placeholder paths.
    placeholders = [f"data.{split}=." for split in rows_by_split]
    run_config = load_model(str(config), [*overrides, *placeholders]).config
    for split, rows in rows_by_split.items():
        overrides += _prepare_split_overrides(split, rows, run_config)

    on_poll = None
    if on_metrics:
        on_poll = _MetricsForwarder(RunDirectory(run_config.run_dir), on_metrics).forward_records
    run_child_command(["train", f"--nproc={nproc}", "--", config, *overrides], on_poll)
    return Run(run_config.run_dir)


def _prepare_split_overrides(split: str, rows: Rows, config: Config) -> list[str]:
    """Return the overrides that make training read `rows` as `split`, "train" or "valid".

    In-memory rows are first saved in the run directory.
    """
    if isinstance(rows, str | PathLike):
        return [f"data.{split}={json.dumps(str(rows))}"]

    path = store_table(convert_to_table(rows), config.run_dir / "inputs" / split)
    # An incremental run reads a directory, to which each call with new rows adds a file.
    input_path = path.parent if config.data.incremental and split == "train" else path
    overrides = [f"data.{split}={json.dumps(str(input_path))}"]

    is_column_unset = getattr(config.data, "column", "") is None  # not all models have the setting
    if is_column_unset and SENTENCE_COLUMN in pq.read_schema(path).names:
        overrides.append(f"data.column={SENTENCE_COLUMN}")
    return overrides


class _MetricsForwarder:
    """Passes the records that a training job appends to metrics.jsonl to a callback.

    Create it before the job starts. The callback gets strictly increasing steps, and none of the
    records that existed before.
    """

    def __init__(self, run: RunDirectory, on_metrics: MetricsCallback) -> None:
        self._run = run
        self._on_metrics = on_metrics
        self._last_step = max(run.checkpoints.list_steps(), default=0)
        # An interrupted job can leave records after its last checkpoint, until the next starts.
        self._previous_records = {json.dumps(record) for record in run.read_metrics()}
        self._file_size = 0

    def forward_records(self) -> None:
        """Call the callback for each record that is new since the previous call."""
        if not self._run.metrics.exists():
            return
        file_size = self._run.metrics.stat().st_size
        if file_size == self._file_size:
            return
        self._file_size = file_size

        for record in self._run.read_metrics():
            if self._is_new(record):
                self._last_step = record.pop("step")
                self._on_metrics(_extract_scalar_metrics(record), self._last_step)

    def _is_new(self, record: dict[str, Any]) -> bool:
        return record["step"] > self._last_step and json.dumps(record) not in self._previous_records


def _extract_scalar_metrics(record: dict[str, Any]) -> dict[str, float]:
    """Return the numbers in `record`. "@" in a name becomes "_at_", because MLflow rejects it."""
    return {
        name.replace("@", "_at_"): value
        for name, value in record.items()
        if isinstance(value, int | float)
    }
