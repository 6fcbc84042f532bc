"""The GPU kernel for GloVe."""

import triton
import triton.language as tl

from .rows import add_rows, compute_damping, load_rows


@triton.jit
def _apply_adagrad(rows, slots, state_slots, mask, gradient, damping, WIDTH: tl.constexpr):
    state = load_rows(rows, state_slots, mask, WIDTH, gradient.shape[1])
    add_rows(rows, slots, mask, -gradient * tl.rsqrt(state + 1) * damping[:, None], WIDTH)
    add_rows(rows, state_slots, mask, gradient * gradient, WIDTH)


@triton.jit(do_not_specialize=["count", "dim", "split", "gap"])
def train_records(
    matrix, split, gap, slots, record_counts, losses, records, count, dim, x_max, alpha, rate,
    word_factor, context_factor, contention,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Train on `count` records, as `kernels.cpu.glove.train_records` does, a tile at a time.

    Args:
        matrix, split, gap: The `rows` of `kernels.gpu.rows`. Column `dim` of a row is its bias.
        slots: [words, 4]: the word vector, the context vector, and their Adagrad states.
        record_counts: [words]: the number of records that each word occurs in.
        losses: A scalar, to which the loss is added.
        records: [count, 3] int32: word, context, and the bits of a float32 co-occurrence count.
        word_factor, context_factor: 0 for a frozen table, and otherwise 1.
        contention: As `compute_damping` takes it.
    """
    rows = (matrix, split, gap)
    columns = tl.arange(0, COLUMNS)[None, :]
    loss = tl.zeros([TILE], tl.float32)
    records_per_program = tl.cdiv(tl.cdiv(count, TILE), tl.num_programs(0)) * TILE
    program_start = tl.program_id(0) * records_per_program
    program_stop = tl.minimum((tl.program_id(0) + 1) * records_per_program, count)
    for start in range(program_start, program_stop, TILE):
        indices = start + tl.arange(0, TILE)
        mask = indices < count
        record = records + 3 * indices.to(tl.int64)
        words = tl.load(record, mask, 0)
        contexts = tl.load(record + 1, mask, 0)
        cooccurrences = tl.load(record + 2, mask, 0).to(tl.float32, bitcast=True)
        targets = tl.log(tl.where(mask, cooccurrences, 1))
        weights = tl.where(mask, tl.exp(alpha * tl.minimum(targets - tl.log(x_max), 0)), 0)

        word_entries = slots + 4 * words.to(tl.int64)
        context_entries = slots + 4 * contexts.to(tl.int64) + 1
        word_slots = tl.load(word_entries)
        context_slots = tl.load(context_entries)
        word_rows = load_rows(rows, word_slots, mask, WIDTH, COLUMNS)
        context_rows = load_rows(rows, context_slots, mask, WIDTH, COLUMNS)
        terms = tl.where(columns == dim, word_rows + context_rows, word_rows * context_rows)
        errors = tl.sum(terms, 1) - targets
        loss += 0.5 * weights * errors * errors

        weighted_errors = (weights * errors)[:, None]
        gradient = word_factor * weighted_errors * tl.where(columns == dim, 1, rate * context_rows)
        damping = compute_damping(record_counts, words, mask, contention)
        state_slots = tl.load(word_entries + 2)
        _apply_adagrad(rows, word_slots, state_slots, mask, gradient, damping, WIDTH)

        gradient = context_factor * weighted_errors * tl.where(columns == dim, 1, rate * word_rows)
        damping = compute_damping(record_counts, contexts, mask, contention)
        state_slots = tl.load(context_entries + 2)
        _apply_adagrad(rows, context_slots, state_slots, mask, gradient, damping, WIDTH)
    tl.atomic_add(losses, tl.sum(loss), sem="relaxed")
