"""Reading and updating rows that thousands of other programs update concurrently.

A `rows` argument spans two matrices. It is the tuple (pointer to the first matrix, first slot that
lies in the second, offset that such a slot adds to its row's address, in units of 8 values).
"""

import triton
import triton.language as tl


@triton.jit
def _compute_pointers(rows, slots, mask, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the [slots, COLUMNS] pointers to the rows' values, and their mask."""
    columns = tl.arange(0, COLUMNS)[None, :]
    matrix, split, gap = rows
    starts = slots.to(tl.int64) * WIDTH + (slots >= split).to(tl.int64) * gap * 8
    return matrix + starts[:, None] + columns, mask[:, None] & (columns < WIDTH)


@triton.jit
def load_rows(rows, slots, mask, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, value_mask = _compute_pointers(rows, slots, mask, WIDTH, COLUMNS)
    # Bypass the multiprocessor's L1 cache, which would miss other programs' updates.
    return tl.load(pointers, value_mask, 0, cache_modifier=".cg")


@triton.jit
def add_rows(rows, slots, mask, updates, WIDTH: tl.constexpr):
    pointers, value_mask = _compute_pointers(rows, slots, mask, WIDTH, updates.shape[1])
    tl.atomic_add(pointers, updates, value_mask, sem="relaxed")


@triton.jit
def compute_damping(frequencies, slots, mask, contention):
    """Return the factor for each row's update, which is near 1 for rare rows.

    Concurrent programs all update a frequent row from the same value, and their sum would
    overshoot. This is the rule of `words.damping`, for very many replicas and one curvature.
    `contention` times a row's frequency is its learning rate x curvature x concurrent updates.
    """
    exposure = tl.maximum(tl.load(frequencies + slots, mask, 0) * contention, 1e-3)
    return (1 - tl.exp(-exposure)) / exposure
