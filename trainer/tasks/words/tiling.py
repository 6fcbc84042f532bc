"""Launch parameters of the word models' GPU kernels."""

import math
from typing import NamedTuple, Self

import torch

_MIN_COLUMNS = 16  # the smallest dimension that Triton's matrix product accepts
# (tile_size, block_size, warp_count) by column count. Wider rows leave fewer registers and less
# shared memory.
_TILE_SHAPES = {128: (32, 64, 4), 256: (16, 32, 4), 512: (16, 16, 4), 1024: (16, 16, 8)}
# Negatives that a tile draws, for each negative of one word. With fewer, each drawn row would
# receive too large an update.
_DRAWS_PER_NEGATIVE = 2
# The progress of a frequent row is limited per wave of concurrent programs.
_MIN_WAVES_PER_EPOCH = 400


class Tiling(NamedTuple):
    column_count: int  # the row width, rounded up to a power of two
    tile_size: int  # consecutive words or records that a program trains at once
    block_size: int  # output rows per matrix product
    warp_count: int
    draw_count: int  # negatives that the words of a tile share

    @classmethod
    def from_width(cls, width: int, negatives_per_word: float) -> Self:
        column_count = round_up_columns(width)
        tile_size, block_size, warp_count = _TILE_SHAPES[max(column_count, min(_TILE_SHAPES))]
        draw_count = math.ceil(_DRAWS_PER_NEGATIVE * negatives_per_word / tile_size) * tile_size
        return cls(column_count, tile_size, block_size, warp_count, draw_count)


def round_up_columns(width: int) -> int:
    """Return the smallest power of two that is a valid Triton block width for rows of `width`."""
    return max(1 << (width - 1).bit_length(), _MIN_COLUMNS)


def choose_program_count(device: torch.device, tiles_per_epoch: float, programs_per_sm: int) -> int:
    """Return the number of concurrent programs to launch.

    `programs_per_sm` is the number whose registers fit in one streaming multiprocessor.
    """
    if device.type == "cuda":
        sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    else:
        sm_count = 1
    max_programs = int(tiles_per_epoch / _MIN_WAVES_PER_EPOCH)
    return max(min(max_programs, programs_per_sm * sm_count), 1)
