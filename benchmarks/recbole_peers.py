"""RecBole's LightGCN and SASRec, with their test metrics after each epoch."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.harness import print_figures

_COMMON_SETTINGS = {
    "data_path": ".",
    "load_col": None,
    "topk": [10, 20],
    "metrics": ["Recall", "NDCG"],
    "valid_metric": "NDCG@10",
    "use_gpu": False,
    "log_tensorboard": False,
}
_MODEL_SETTINGS = {
    "LightGCN": {
        # The layers and the regularization are those of its paper.
        "n_layers": 3,
        "reg_weight": 1e-4,
        # RecBole accepts a predefined split only as the suffixes of three files.
        "benchmark_filename": ["train", "test", "test"],
        "eval_batch_size": 1 << 25,
    },
    "SASRec": {
        "train_neg_sample_args": None,
        "train_batch_size": 256,
        "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO"},
        "eval_batch_size": 4096,
    },
}
_COLUMN_HEADERS = {"user": "user_id:token", "item": "item_id:token", "time": "timestamp:float"}
_EPOCH_LIMIT = 1000


def restore_removed_apis() -> None:
    """RecBole uses names that recent releases of NumPy and SciPy have removed."""
    np.float_ = np.float64
    np.complex_ = np.complex128
    np.unicode_ = np.str_
    scipy.sparse.dok_matrix._update = lambda self, values: self._dict.update(values)


def write_dataset(tables: list[pd.DataFrame]) -> None:
    """Write RecBole's data set `log` in the working directory, from one table or two splits."""
    Path("log").mkdir()
    suffixes = [".train", ".test"] if len(tables) > 1 else [""]
    for table, suffix in zip(tables, suffixes, strict=True):
        renamed = table.rename(columns=_COLUMN_HEADERS)
        renamed.to_csv(f"log/log{suffix}.inter", sep="\t", index=False)


def train_and_report(model_name: str, time_limit_seconds: float) -> None:
    """Train whole epochs on the data set `log`, until their total time exceeds the limit."""
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.trainer import Trainer
    from recbole.utils import get_model

    config = Config(model_name, "log", config_dict=_COMMON_SETTINGS | _MODEL_SETTINGS[model_name])
    train_loader, _, test_loader = data_preparation(config, create_dataset(config))
    model_class = get_model(model_name)
    trainer = Trainer(config, model_class(config, train_loader.dataset))

    train_seconds = 0.0
    for epoch in range(1, _EPOCH_LIMIT):
        started = time.monotonic()
        trainer._train_epoch(train_loader, epoch)
        train_seconds += time.monotonic() - started

        metrics = trainer.evaluate(test_loader, load_best_model=False)
        print_figures(f"epoch {epoch}", train_s=train_seconds, **metrics)
        if train_seconds > time_limit_seconds:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=_MODEL_SETTINGS)
    parser.add_argument(
        "files",
        type=Path,
        nargs="+",
        help="Parquet files: the training pairs and the test pairs, or one event log",
    )
    parser.add_argument("--minutes", type=float, default=10, help="the limit of training time")
    options = parser.parse_args()

    restore_removed_apis()
    tables = [pd.read_parquet(file) for file in options.files]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_dataset(tables)
        train_and_report(options.model, 60 * options.minutes)


if __name__ == "__main__":
    main()
