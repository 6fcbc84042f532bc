"""Synthetic click logs with given table sizes and list lengths, such as MLPerf's."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

NUMERIC_COLUMN_COUNT = 13
# MLPerf's DLRM-DCNv2, with its five tables of 40 M rows halved to fit one GPU.
MLPERF_TABLE_SIZES = [
    20_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 20_000_000, 3_067_956, 405_282, 10,
    2209, 11_938, 155, 4, 976, 14, 20_000_000, 20_000_000, 20_000_000, 590_152, 12_973, 108, 36,
]  # fmt: skip
MLPERF_LIST_LENGTHS = [
    3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1,
]  # fmt: skip
_INFORMATIVE_COLUMN_COUNT = 8
_SCATTER_MULTIPLIER = 2_654_435_761


def create_click_log(
    directory: Path, row_count: int, table_sizes: list[int], list_lengths: list[int]
) -> list[str]:
    """Write training and validation files, unless they exist. Return a long job's settings."""
    if not directory.exists():
        directory.mkdir(parents=True)
        _write_log(directory / "train.parquet", row_count, table_sizes, list_lengths, seed=0)
        _write_log(directory / "valid.parquet", row_count // 8, table_sizes, list_lengths, seed=1)
    features = [
        f"data.features.c{index}={{mapping: identity, size: {size}, pooling: sum}}"
        for index, size in enumerate(table_sizes)
    ]
    return [
        f"data.train={directory}/train.parquet",
        f"data.valid={directory}/valid.parquet",
        f"run_dir={directory}",
        "data.label=label",
        "data.transform=log",
        "train.epochs=10000",  # of which only some steps are timed
        *features,
    ]


def _write_log(
    path: Path, row_count: int, table_sizes: list[int], list_lengths: list[int], seed: int
) -> None:
    """Ids follow Zipf's law and are scattered over their table. Some columns predict the label."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    numbers = torch.randn(NUMERIC_COLUMN_COUNT, row_count, device=device)
    columns = {f"n{index}": values for index, values in enumerate(numbers.exp().cpu().numpy())}
    logits = numbers[0] * numbers[1] / 2 - 1
    for index, (size, length) in enumerate(zip(table_sizes, list_lengths, strict=True)):
        quantiles = torch.rand(row_count, length, dtype=torch.float64, device=device)
        frequency_ranks = ((size + 1) ** quantiles).long()
        if index < _INFORMATIVE_COLUMN_COUNT:
            logits += 0.8 * (frequency_ranks[:, 0] * (index + 1.3)).sin()
        ids = (frequency_ranks * _SCATTER_MULTIPLIER % size).int().flatten().cpu().numpy()
        columns[f"c{index}"] = pa.FixedSizeListArray.from_arrays(ids, length) if length > 1 else ids
    columns["label"] = logits.sigmoid().bernoulli().int().cpu().numpy()
    pq.write_table(pa.table(columns), path, compression="none", use_dictionary=False)
