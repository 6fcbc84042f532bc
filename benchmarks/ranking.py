"""Click models' quality: with default settings, with several labels, and after tuning."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import evaluate_run, print_figures, read_summary, run_shardvec

_REGRESSION_LABEL = "play_time_ms"
_LABELS = ["is_click", "long_view", "is_like", "is_profile_enter", _REGRESSION_LABEL]
_CATEGORICAL_SUFFIXES = ("id", "tag", "tab")
_SEED_COUNT = 3


def train_and_evaluate(
    kind: str, run_dir: Path, files: list[Path], *settings: str
) -> dict[str, float]:
    """Return the AUC or R² of each label on the test rows, and the training times.

    `files` are the training, validation and test files.
    """
    paths = [f"data.train={files[0]}", f"data.valid={files[1]}", f"run_dir={run_dir}"]
    training = run_shardvec("train", kind, *paths, *settings)
    metrics = evaluate_run(run_dir, files[2])
    scores = {name: value for name, value in metrics.items() if name.startswith(("auc", "r2"))}
    return scores | {"train_s": read_summary(run_dir)["train_seconds"], "whole_s": training.seconds}


def report_mean_over_seeds(
    name: str, kind: str, directory: Path, files: list[Path], *settings: str
) -> None:
    results = [
        train_and_evaluate(kind, directory / f"{name}-{seed}", files, *settings, f"seed={seed}")
        for seed in range(_SEED_COUNT)
    ]
    print_figures(name, **pd.DataFrame(results).mean())


def report_lightgbm(rows: pd.DataFrame, splits: dict[str, pd.DataFrame]) -> None:
    """Report the R² of LightGBM for the regression label. `splits` are slices of `rows`."""
    import lightgbm

    features = rows.drop(columns=_LABELS)
    dtypes = {
        name: "category" if name.endswith(_CATEGORICAL_SUFFIXES) else float for name in features
    }
    features = features.astype(dtypes)
    inputs = {name: features.loc[split.index] for name, split in splits.items()}
    targets = {name: split[_REGRESSION_LABEL].to_numpy(float) for name, split in splits.items()}

    started = time.monotonic()
    booster = lightgbm.train(
        {"objective": "regression", "learning_rate": 0.03, "verbose": -1},
        lightgbm.Dataset(inputs["train"], targets["train"]),
        num_boost_round=2000,
        valid_sets=[lightgbm.Dataset(inputs["valid"], targets["valid"])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    mean_squared_error = np.mean((booster.predict(inputs["test"]) - targets["test"]) ** 2)
    r2 = 1 - mean_squared_error / targets["test"].var()
    print_figures("LightGBM", r2=r2, train_s=time.monotonic() - started)


def benchmark_labels(options: argparse.Namespace, directory: Path) -> None:
    """Compare models of all labels with a `dcnv2` for each label, and with LightGBM.

    The input is KuaiRand's feedback.parquet, which is split 80/10/10 in time order.
    """
    import lightgbm  # noqa: F401  (if it is missing, fail before the long training runs)

    rows = pd.read_parquet(options.files[0]).drop(columns=["time_ms", "date"])
    valid_start = len(rows) * 8 // 10
    test_start = len(rows) * 9 // 10
    splits = {
        "train": rows[:valid_start],
        "valid": rows[valid_start:test_start],
        "test": rows[test_start:],
    }
    files = [directory / f"{name}.parquet" for name in splits]
    for split, file in zip(splits.values(), files, strict=True):
        split.to_parquet(file, index=False)

    all_labels = f"[{','.join(_LABELS)}]"
    for kind in options.models:
        report_mean_over_seeds(kind, kind, directory, files, f"data.label={all_labels}")
    for label in _LABELS:
        settings = [f"data.label={label}", f"data.ignore={all_labels}"]
        report_mean_over_seeds(label, "dcnv2", directory, files, *settings)
    report_lightgbm(rows, splits)


def benchmark_defaults(options: argparse.Namespace, directory: Path) -> None:
    """The inputs are a training, a validation and a test file, with a `label` column."""
    kind = options.models[0]
    report_mean_over_seeds("defaults", kind, directory, options.files, "data.label=label")


def benchmark_tuning(options: argparse.Namespace, directory: Path) -> None:
    """Evaluate the best run of ten minutes of `tune`, on the inputs of `benchmark_defaults`."""
    train_file, valid_file, test_file = options.files
    settings = [
        f"data.train={train_file}",
        f"data.valid={valid_file}",
        "data.label=label",
        f"run_dir={directory}",
    ]
    print(run_shardvec("tune", options.models[0], *settings).output)
    print_figures("tuned", **evaluate_run(directory / "best", test_file))


PARTS = {"labels": benchmark_labels, "defaults": benchmark_defaults, "tuned": benchmark_tuning}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=["dcnv2"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        PARTS[options.part](options, Path(directory))


if __name__ == "__main__":
    main()
