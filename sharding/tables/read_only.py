"""A read-only shard on a CPU. Scoring with it avoids the slow import of TorchRec."""

import torch

from ..planner import StorageSpec
from .pooling import pool_rows


class ReadOnlyTable:
    def __init__(self, row_count: int, storage: StorageSpec) -> None:
        dtype = torch.float16 if storage.weight_precision == "fp16" else torch.float32
        self.tensors = {"weight": torch.empty(row_count, storage.padded_dim, dtype=dtype)}

    def lookup(
        self, local_rows: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        rows = self.tensors["weight"].index_select(0, local_rows).float()
        return pool_rows(rows, None, offsets, weights)
