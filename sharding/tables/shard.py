"""A rank's rows of one table, and their initial values."""

import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from ..layout import RowLayout
from ..planner import TableSpec

_VALUES_PER_INITIALIZED_BLOCK = 1 << 20
_ROWS_PER_ID_BLOCK = 1 << 16


@dataclass(frozen=True)
class Shard:
    """Writable views of this rank's rows of one table, without their padding columns."""

    layout: RowLayout
    rows: range  # of the whole table
    tensors: dict[str, torch.Tensor]  # "weight" and the optimizer's states

    def compute_ids(self) -> np.ndarray:
        """Return the id in each row. Unused rows have ids from `layout.size` on."""
        return self.layout.compute_ids(np.arange(self.rows.start, self.rows.stop))

    def iterate_id_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of row indices within the shard, and their ids. Unused rows are omitted."""
        for start in range(0, len(self.rows), _ROWS_PER_ID_BLOCK):
            local_rows = np.arange(start, min(start + _ROWS_PER_ID_BLOCK, len(self.rows)))
            ids = self.layout.compute_ids(self.rows.start + local_rows)
            is_used = ids < self.layout.size
            yield local_rows[is_used], ids[is_used]


def initialize_shard(shard: Shard, spec: TableSpec, seed: int) -> None:
    """Fill the weights with random values that do not depend on how the table is sharded.

    Each table has one random stream, and each block of rows advances it to its first row.
    """
    if not spec.init_range:
        return
    weight = shard.tensors["weight"]
    dim = weight.shape[1]
    draws_per_row = math.ceil(dim / 2)  # a 64-bit draw yields two floats
    rows_per_block = _VALUES_PER_INITIALIZED_BLOCK // dim

    def fill_block(start: int) -> None:
        block = weight[start : start + rows_per_block]
        bit_generator = np.random.PCG64([seed, zlib.crc32(spec.name.encode())])
        bit_generator.advance((shard.rows.start + start) * draws_per_row)
        shape = (len(block), 2 * draws_per_row)
        values = np.random.Generator(bit_generator).random(shape, np.float32)
        values -= 0.5
        if spec.is_normal:  # the inverse CDF of a normal distribution truncated at two deviations
            torch.from_numpy(values).mul_(2 * math.erf(2**0.5)).erfinv_().div_(2 * 2**0.5)
        values *= 2 * spec.init_range
        block.copy_(torch.from_numpy(values[:, :dim]))

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        list(executor.map(fill_block, range(0, len(weight), rows_per_block)))
