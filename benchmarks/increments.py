"""Incremental training on one day of data at a time, compared with retraining on all the data.

Each part works in a temporary directory, which has the days' files in `log`, and the incremental
run in `daily`.
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import evaluate_run, print_figures, read_summary, run_shardvec
from benchmarks.retrieval import read_lightgcn_pairs
from shardvec import Embeddings
from shardvec.trainer.runs.run_directory import RunDirectory

# The first of five days gets 80% of a data set, and each later day 5%.
_DAY_BOUNDARIES = [0.8, 0.85, 0.9, 0.95]
_KUAIRAND_COLUMNS = [
    "is_click", "user_id", "video_id", "author_id", "tag", "tab", "hourmin", "duration_ms",
]  # fmt: skip
_KUAIRAND_TEST_DAY_COUNT = 3
_GLOBO_DAY_COUNT = 16
_HOURS_PER_DAY = 24
_SYNTHETIC_SETTINGS = ["data.label=click", "data.categorical=[user,item]"]
_POLL_INTERVAL_SECONDS = 0.005
_MAX_KILL_DELAY_SECONDS = 0.4


def build_incremental_command(kind: str, directory: Path, *settings: str) -> list[str]:
    paths = [f"data.train={directory}/log", f"run_dir={directory}/daily"]
    return ["train", kind, *paths, "data.incremental=true", *settings]


def train_from_scratch(kind: str, directory: Path, files: list[Path], *settings: str) -> Path:
    """Train a new run on `files`, in place of the previous one. Return its directory."""
    run_dir = directory / "retrained"
    shutil.rmtree(run_dir, ignore_errors=True)
    file_list = json.dumps([str(file) for file in files])
    run_shardvec("train", kind, f"data.train={file_list}", f"run_dir={run_dir}", *settings)
    return run_dir


def assign_days(row_count: int) -> np.ndarray:
    """Return a random day's index for each row."""
    return np.searchsorted(_DAY_BOUNDARIES, np.random.default_rng(0).random(row_count))


def compare_with_retraining(
    kind: str,
    directory: Path,
    settings: list[str],
    evaluate: Callable[[Path], dict[str, float]],
    metric: str,
) -> None:
    """Report `metric` after the first day, after all increments, and after retraining.

    The first day is an ordinary run, from which the increments are warm-started. `evaluate` takes
    a run's directory and returns its metrics.
    """
    first_file, *later_files = sorted(directory.glob("log/*"))
    first_dir = train_from_scratch(kind, directory, [first_file], *settings)
    first_score = evaluate(first_dir)[metric]

    source_dir = first_dir.rename(directory / "first")
    first_file = first_file.rename(directory / first_file.name)  # so that it is no increment
    warm_start = f"warm_start.source={source_dir}"
    run_shardvec(*build_incremental_command(kind, directory, *settings, warm_start))

    retrained_dir = train_from_scratch(kind, directory, [first_file, *later_files], *settings)
    print_figures(
        kind,
        day_1=first_score,
        day_5=evaluate(directory / "daily")[metric],
        increment_s=read_summary(directory / "daily")["train_seconds"] / len(_DAY_BOUNDARIES),
        retrained=evaluate(retrained_dir)[metric],
        retrained_s=read_summary(retrained_dir)["train_seconds"],
    )


def benchmark_clicks(options: argparse.Namespace, directory: Path) -> None:
    """Report the AUC on each of the last days, before training on that day.

    The input is KuaiRand's feedback.parquet.
    """
    for date, rows in pd.read_parquet(options.files[0]).groupby("date"):
        rows[_KUAIRAND_COLUMNS].to_parquet(directory / f"log/{date}.parquet", index=False)
    files = sorted(directory.glob("log/*"))
    settings = ["data.label=is_click", *options.settings]
    run_shardvec(*build_incremental_command("dcnv2", directory, *settings))

    increments = read_summary(directory / "daily")["increments"]
    for day in range(len(increments) - _KUAIRAND_TEST_DAY_COUNT, len(increments)):
        retrained_dir = train_from_scratch("dcnv2", directory, files[:day], *settings)
        print_figures(
            Path(increments[day]["files"][0]).name,
            auc=increments[day]["metrics"]["auc"],
            train_s=increments[day - 1]["train_seconds"],
            retrained_auc=evaluate_run(retrained_dir, files[day])["auc"],
            retrained_s=read_summary(retrained_dir)["train_seconds"],
        )


def benchmark_pairs(options: argparse.Namespace, directory: Path) -> None:
    """The inputs are Gowalla's train.txt.gz, which is split into five days, and test.txt.gz."""
    train, test = (
        pd.DataFrame(read_lightgcn_pairs(file), columns=["user", "item"]) for file in options.files
    )
    test_file = directory / "test.parquet"
    test.to_parquet(test_file)
    for day, rows in train.groupby(assign_days(len(train))):
        rows.to_parquet(directory / f"log/{day}.parquet", index=False)

    settings = ["data.user=user", "data.item=item", *options.settings]
    evaluate = partial(evaluate_run, file=test_file)
    compare_with_retraining("two_tower", directory, settings, evaluate, "recall@20")


def benchmark_words(options: argparse.Namespace, directory: Path) -> None:
    """The inputs are a gzipped corpus, whose lines are split into five days, and analogies."""
    with gzip.open(options.files[0], "rt") as file:
        lines = pd.Series(file.readlines())
    for day, day_lines in lines.groupby(assign_days(len(lines))):
        (directory / f"log/{day}.txt").write_text("".join(day_lines))

    def evaluate_analogies(run_dir: Path) -> dict[str, float]:
        return evaluate_run(run_dir, options.files[1], "--most-frequent=30000")

    compare_with_retraining("sgns", directory, options.settings, evaluate_analogies, "analogy")


def benchmark_news(options: argparse.Namespace, directory: Path) -> None:
    """Report each day's table sizes, recall and speed, when ids expire after three days.

    The input is a directory with Globo's clicks, in one file per hour.
    """
    hourly_files = sorted(options.files[0].glob("*.csv"))[: _GLOBO_DAY_COUNT * _HOURS_PER_DAY]
    for hour, file in enumerate(hourly_files):
        day_directory = directory / f"log/day-{hour // _HOURS_PER_DAY + 1}"
        day_directory.mkdir(exist_ok=True)
        shutil.copyfile(file, day_directory / file.name)
    settings = [
        "data.user=user_id",
        "data.item=click_article_id",
        "data.time=click_timestamp",
        "data.expire_after=3d",
        *options.settings,
    ]
    run_shardvec(*build_incremental_command("two_tower", directory, *settings))

    for day, increment in enumerate(read_summary(directory / "daily")["increments"], 1):
        changes = increment["changes"]
        print_figures(
            f"day {day}, thousands",
            user_id=changes["user_id"]["ids"] / 1000,
            click_article_id=changes["click_article_id"]["ids"] / 1000,
            recall=increment["metrics"].get("recall@20", np.nan),
            us_per_row=1e6 * increment["train_seconds"] / increment["examples"],
        )
    print_figures("rows, thousands", users=len(Embeddings(directory / "daily", "user_id")) / 1000)


def write_synthetic_day(path: Path, users: np.ndarray) -> None:
    """Write a row for each entry of `users`, with a random item and a label that both determine."""
    items = np.random.default_rng(len(users)).integers(1000, size=len(users))
    columns = {
        "user": pa.array(users).cast(pa.string()),
        "item": items,
        "click": (items + users % 3) % 7 < 2,
    }
    pq.write_table(pa.table(columns), path)


def benchmark_scale(options: argparse.Namespace, directory: Path) -> None:
    """Time a day with a row for each of `--ids` users, and then one with 1% as many, half new."""
    generator = np.random.default_rng(0)
    daily_users = [
        generator.permutation(options.ids),
        generator.choice(2 * options.ids, options.ids // 100, replace=False),
    ]
    settings = [*_SYNTHETIC_SETTINGS, "data.min_count=1", *options.settings]

    for day, users in enumerate(daily_users, 1):
        write_synthetic_day(directory / f"log/{day}.parquet", users)
        training = run_shardvec(*build_incremental_command("dcnv2", directory, *settings))
        throughputs = [
            record["examples_per_second"]
            for record in RunDirectory(directory / "daily").read_metrics()
            if record["increment"] == day
        ]
        print_figures(f"day {day}", whole_s=training.seconds, examples_per_s=np.median(throughputs))


def start_and_kill_job(arguments: list[str], run: RunDirectory, generator: random.Random) -> bool:
    """Kill a job soon after its first new checkpoint. Return False if it had already exited."""
    initial_steps = run.checkpoints.list_steps()[:1]
    command = [sys.executable, "-m", "shardvec", *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and run.checkpoints.list_steps()[:1] == initial_steps:
            time.sleep(_POLL_INTERVAL_SECONDS)
        time.sleep(generator.random() * _MAX_KILL_DELAY_SECONDS)
        was_running = job.poll() is None
        job.kill()
    return was_running


def benchmark_kills(options: argparse.Namespace, directory: Path) -> None:
    """Compare jobs that are killed 20 times over five increments with an uninterrupted one."""
    for day in range(5):
        users = np.random.default_rng(day).integers(9000, size=9000) + 3000 * day
        write_synthetic_day(directory / f"log/{day}.parquet", users)
    settings = [
        *_SYNTHETIC_SETTINGS,
        "data.expire_after_increments=2",
        "train.threads=1",
        "train.batch_size=50",
        "checkpoint.every_seconds=0.05",
    ]
    # The rank count of each attempt that is killed. The first scenario is the reference.
    scenarios = {"uninterrupted": [], "one rank": [1] * 20, "changing ranks": [1, 2, 1, 3] * 5}

    generator = random.Random(0)
    reference = None
    for name, rank_counts in scenarios.items():
        run = RunDirectory(directory / name)
        command = build_incremental_command("dcnv2", directory, *settings, f"run_dir={run.path}")
        kill_count = 0
        for rank_count in rank_counts:
            if start_and_kill_job([*command, f"--nproc={rank_count}"], run, generator):
                kill_count += 1
        run_shardvec(*command)

        with Embeddings(run.path, "user") as vectors:
            keys = vectors.keys
            rows = vectors.to_numpy()
        if reference is None:
            reference = (keys, rows)
        expected_keys, expected_rows = reference
        print_figures(
            name,
            kills=kill_count,
            examples=read_summary(run.path)["examples"],
            same_keys=keys == expected_keys,
            max_difference=abs(rows - expected_rows).max(),
        )


PARTS = {
    "clicks": benchmark_clicks,
    "pairs": benchmark_pairs,
    "words": benchmark_words,
    "news": benchmark_news,
    "scale": benchmark_scale,
    "kills": benchmark_kills,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--ids", type=int, default=50_000_000, help="for `scale`: distinct users")
    parser.add_argument("--settings", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "log").mkdir()
        PARTS[options.part](options, Path(directory))


if __name__ == "__main__":
    main()
