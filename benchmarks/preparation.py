"""The time and memory to prepare a synthetic log in Criteo's format."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import print_figures, run_shardvec
from benchmarks.zipf_data import NUMERIC_COLUMNS, SCATTER_MULTIPLIER, sample_zipf

# Roughly the numbers of distinct ids in the columns of Criteo's 45 M-row log.
_ID_COUNTS = [
    1460, 583, 10_000_000, 2_000_000, 305, 24, 12_500, 633, 3, 93_000, 5700, 8_000_000, 3200,
    27, 15_000, 5_000_000, 10, 5650, 2170, 4, 7_000_000, 18, 15, 286_000, 105, 142_000,
]  # fmt: skip
_MISSING_FRACTION = 0.2  # of the numeric values
_ROWS_PER_BLOCK = 500_000
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo_log(path: Path, row_count: int) -> None:
    """Write tab-separated rows with no header: a label, 13 integers and 26 hexadecimal ids."""
    generator = np.random.default_rng(0)
    options = pa.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, row_count, _ROWS_PER_BLOCK):
            block_size = min(_ROWS_PER_BLOCK, row_count - start)
            pa.csv.write_csv(_generate_block(generator, block_size), file, options)


def _generate_block(generator: np.random.Generator, row_count: int) -> pa.Table:
    columns = [pa.array(generator.integers(2, size=row_count))]
    for _ in NUMERIC_COLUMNS:
        values = generator.lognormal(2, 2, row_count).astype(np.int64)
        is_missing = generator.random(row_count) < _MISSING_FRACTION
        columns.append(pa.array(values, mask=is_missing))
    for id_count in _ID_COUNTS:
        frequency_ranks = sample_zipf(generator, id_count, row_count).astype(np.uint32)
        columns.append(_format_as_hex(frequency_ranks * np.uint32(SCATTER_MULTIPLIER)))
    return pa.table(columns, names=[str(index) for index in range(len(columns))])


def _format_as_hex(ids: np.ndarray) -> pa.Array:
    """Format each uint32 as eight hexadecimal digits, the least significant one first."""
    shifts = np.arange(0, 32, 4, dtype=np.uint32)
    characters = _HEX_DIGITS[(ids[:, None] >> shifts) & 0xF]
    return pa.array(characters.view("S8").ravel()).cast(pa.string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    options = parser.parse_args()
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            log = Path(directory, "log.tsv")
            write_criteo_log(log, row_count)
            settings = [f"data.train={log}", "data.format=criteo", "data.label=label"]
            preparation = run_shardvec("prepare", "dlrm", *settings, f"run_dir={directory}/run")
            print_figures(
                f"{row_count:,} rows", seconds=preparation.seconds, peak_gb=preparation.peak_gb
            )


if __name__ == "__main__":
    main()
