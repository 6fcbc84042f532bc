"""The dot products of all pairs of an example's vectors, and their gradient.

BLAS is slow on thousands of tiny matrices, and would compute every pair twice. The vectors are
passed in two contiguous float32 arrays, `head` and `tail`, which saves concatenating them. Their
width is a multiple of LANES. Pairs are ordered (0, 1), (0, 2), ..., (1, 2), ...
"""

import numpy as np
from numba import njit, prange

from .simd import (
    FLOAT32_BYTES,
    LANES,
    TILE_ROWS,
    Register,
    force_inline,
    get_row_pointer,
    load_f32,
    splat_f32,
    store_f32,
)
from .tile import Tile, add_products, compute_dot_products

_CHUNK_SIZE = 64  # examples that share a thread's scratch space


@njit(parallel=True, cache=True, error_model="numpy")
def compute_pair_products(head: np.ndarray, tail: np.ndarray, products: np.ndarray) -> None:
    """Compute the forward pass.

    Args:
        head: [examples, head vectors, width].
        tail: [examples, tail vectors, width].
        products: Output, [examples, pairs].
    """
    vector_count = head.shape[1] + tail.shape[1]
    for chunk in prange((len(tail) + _CHUNK_SIZE - 1) // _CHUNK_SIZE):
        vectors = np.empty(vector_count + TILE_ROWS, np.intp)
        gram = np.empty((vector_count + 1, vector_count + LANES), np.float32)
        for example in range(chunk * _CHUNK_SIZE, min((chunk + 1) * _CHUNK_SIZE, len(tail))):
            _collect_pointers(head, tail, example, vectors)
            _compute_example_products(vectors, tail.shape[2], gram, products[example])


@njit(parallel=True, cache=True, error_model="numpy")
def compute_pair_gradients(
    head: np.ndarray,
    tail: np.ndarray,
    product_gradients: np.ndarray,
    head_gradients: np.ndarray,
    tail_gradients: np.ndarray,
) -> None:
    """Compute the backward pass.

    Args:
        head: [examples, head vectors, width].
        tail: [examples, tail vectors, width].
        product_gradients: [examples, pairs].
        head_gradients: Output, of the shape of `head`.
        tail_gradients: Output, of the shape of `tail`.
    """
    vector_count = head.shape[1] + tail.shape[1]
    for chunk in prange((len(tail) + _CHUNK_SIZE - 1) // _CHUNK_SIZE):
        vectors = np.empty(vector_count + TILE_ROWS, np.intp)
        gradients = np.empty(vector_count + TILE_ROWS, np.intp)
        weights = np.zeros((vector_count, vector_count + TILE_ROWS), np.float32)
        for example in range(chunk * _CHUNK_SIZE, min((chunk + 1) * _CHUNK_SIZE, len(tail))):
            _collect_pointers(head, tail, example, vectors)
            _collect_pointers(head_gradients, tail_gradients, example, gradients)
            _compute_example_gradients(
                vectors, tail.shape[2], product_gradients[example], weights, gradients
            )


@njit
def _collect_pointers(head: np.ndarray, tail: np.ndarray, example: int, rows: np.ndarray) -> None:
    """Write the addresses of an example's vectors to `rows`, padded with the last address."""
    head_count = head.shape[1]
    last = tail.shape[1] - 1
    row_bytes = FLOAT32_BYTES * tail.shape[2]
    for i in range(head_count):
        rows[i] = get_row_pointer(head, example) + i * row_bytes
    for i in range(head_count, len(rows)):
        rows[i] = get_row_pointer(tail, example) + min(i - head_count, last) * row_bytes


@njit(error_model="numpy")
def _compute_example_products(
    vectors: np.ndarray, width: int, gram: np.ndarray, products: np.ndarray
) -> None:
    """Compute the upper triangle of the Gram matrix in `gram`, and copy it to `products`."""
    vector_count = len(vectors) - TILE_ROWS
    for i in range(0, vector_count - 1, 2):
        for j in range(i + 1, vector_count, TILE_ROWS):
            upper, lower = compute_dot_products(
                vectors[i], vectors[i + 1], _get_tile(vectors, j), width
            )
            store_f32(get_row_pointer(gram, i), j, upper)
            store_f32(get_row_pointer(gram, i + 1), j, lower)

    pair = 0
    for i in range(vector_count):
        for j in range(i + 1, vector_count):
            products[np.uintp(pair)] = gram[np.uintp(i), np.uintp(j)]
            pair += 1


@njit(error_model="numpy")
def _compute_example_gradients(
    vectors: np.ndarray,
    width: int,
    product_gradients: np.ndarray,
    weights: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Expand `product_gradients` to the symmetric `weights`, and store `weights @ vectors`."""
    vector_count = len(vectors) - TILE_ROWS
    pair = 0
    for i in range(vector_count):
        for j in range(i + 1, vector_count):
            value = product_gradients[np.uintp(pair)]
            weights[np.uintp(i), np.uintp(j)] = value
            weights[np.uintp(j), np.uintp(i)] = value
            pair += 1

    for tile_start in range(0, vector_count, TILE_ROWS):
        first = np.uintp(tile_start)
        tile = _get_tile(gradients, tile_start)
        # Two registers of columns at a time. If their number is odd, the last is computed twice.
        for column in range(0, width, 2 * LANES):
            next_column = min(column + LANES, width - LANES)
            a0 = a1 = a2 = a3 = a4 = a5 = b0 = b1 = b2 = b3 = b4 = b5 = splat_f32(0.0)
            for j in range(vector_count):
                row = np.uintp(j)
                x = load_f32(vectors[row], column)
                y = load_f32(vectors[row], next_column)
                a0, b0 = add_products(a0, b0, x, y, splat_f32(weights[row, first]))
                a1, b1 = add_products(a1, b1, x, y, splat_f32(weights[row, first + np.uintp(1)]))
                a2, b2 = add_products(a2, b2, x, y, splat_f32(weights[row, first + np.uintp(2)]))
                a3, b3 = add_products(a3, b3, x, y, splat_f32(weights[row, first + np.uintp(3)]))
                a4, b4 = add_products(a4, b4, x, y, splat_f32(weights[row, first + np.uintp(4)]))
                a5, b5 = add_products(a5, b5, x, y, splat_f32(weights[row, first + np.uintp(5)]))
            _store_in_reverse(tile, column, (a0, a1, a2, a3, a4, a5))
            _store_in_reverse(tile, next_column, (b0, b1, b2, b3, b4, b5))


@force_inline
def _store_in_reverse(tile: Tile, column: int, values: tuple[Register, ...]) -> None:
    """Store the last row first: padding repeats a real row, whose value must be stored after it."""
    store_f32(tile[5], column, values[5])
    store_f32(tile[4], column, values[4])
    store_f32(tile[3], column, values[3])
    store_f32(tile[2], column, values[2])
    store_f32(tile[1], column, values[1])
    store_f32(tile[0], column, values[0])


@force_inline
def _get_tile(rows: np.ndarray, start: int) -> Tile:
    return (
        rows[start],
        rows[start + 1],
        rows[start + 2],
        rows[start + 3],
        rows[start + 4],
        rows[start + 5],
    )
