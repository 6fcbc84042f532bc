"""Print a table of each command's seconds, with the peer's in parentheses, and then the outliers.

An outlier is a job that is slower than its peer, or whose cost grows faster than its input.
"""

import argparse
import math
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import run_shardvec
from benchmarks.inputs import BASE_ROW_COUNTS
from benchmarks.sweep.jobs import JOBS, ModelResult, measure_model

_MIN_OUTLIER_SECONDS = 10  # shorter jobs are mostly start-up


def format_cell(result: ModelResult, name: str, decimals: int) -> str:
    text = ""
    if name in result.shardvec:
        text = f"{result.shardvec[name]:.{decimals}f}"
    if name in result.peer:
        prefix = "> " if name in result.timed_out_jobs else ""
        text += f" ({prefix}{result.peer[name]:.{decimals}f})"
    return text


def format_result(result: ModelResult) -> list[str]:
    times = [format_cell(result, job, decimals=1) for job in JOBS]
    memory = format_cell(result, "GB", decimals=1)
    score = format_cell(result, "score", decimals=3)
    return [*times, memory, score]


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def find_outliers(results: dict[float, ModelResult]) -> list[str]:
    """Return a message for each outlier among one model's `results`, which are keyed by scale."""
    messages = []
    for scale, result in results.items():
        for job in JOBS:
            limit = max(_MIN_OUTLIER_SECONDS, result.peer.get(job, math.inf))
            if result.shardvec.get(job, 0) > limit:
                messages.append(f"at scale {scale:g}, {job} is slower than its peer")

    for small, large in pairwise(sorted(results)):
        for name in [*JOBS, "GB"]:
            linear_cost = large / small * results[small].shardvec.get(name, 0)
            if results[large].shardvec.get(name, 0) > linear_cost:
                messages.append(
                    f"from scale {small:g} to {large:g}, {name} grows faster than the input"
                )
    return messages


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = list(BASE_ROW_COUNTS)
    parser.add_argument("--models", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 10])
    parser.add_argument(
        "--timeout-factor",
        type=float,
        default=2,
        help="a peer's timeout, as a multiple of Shardvec's time for the same job",
    )
    parser.add_argument("--glove", type=Path, help="the directory with Stanford's GloVe programs")
    parser.add_argument("--fuxictr", type=Path, help="a checkout of FuxiCTR, for its model_zoo")
    parser.add_argument(
        "--fuxictr-python",
        default=sys.executable,
        help="an interpreter with FuxiCTR, NumPy 1, polars 1 and pyarrow 19",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    print(f"--help takes {run_shardvec('--help').seconds:.2f} s\n")
    header = ["Model", "Scale", *(job.capitalize() for job in JOBS), "GB", "Score"]
    print_row(header)
    print("|---" * len(header) + "|")

    outliers = []
    for kind in options.models:
        results = {}
        for scale in options.scales:
            with tempfile.TemporaryDirectory() as directory:
                results[scale] = measure_model(kind, scale, Path(directory), options)
            print_row([f"`{kind}`", f"{scale:g}", *format_result(results[scale])])
        outliers += [f"{kind}: {message}" for message in find_outliers(results)]

    print()
    print("\n".join(outliers) or "There are no outliers.")


if __name__ == "__main__":
    main()
