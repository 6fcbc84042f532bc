"""The random sampling of `kernels.cpu.sampling`, on a GPU and with identical results.

A *run* is a contiguous range of tokens, which one program subsamples. A row of `runs` holds its
first random state, its offset in `tokens`, and its length, which is at most `RUN`. A token's sign
bit marks the start of a line.
"""

import triton
import triton.language as tl

_GAMMA = tl.constexpr(0x9E3779B97F4A7C15)
_ID_MASK = tl.constexpr(2**31 - 1)


@triton.jit
def _mix_bits(state):
    """The output function of SplitMix64."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _draw_below(bits, bound):
    """Map the upper 32 of 64 random bits to an integer in [0, bound)."""
    return ((bits >> 32) * tl.cast(bound, tl.uint64) >> 32).to(tl.int32)


@triton.jit
def _maximum(left, right):
    return tl.maximum(left, right)


@triton.jit
def _subsample_run(tokens, runs, keep_probabilities, last_id, vocabulary_size, RUN: tl.constexpr):
    """Return this program's tokens, their random states, and 1 for each that is retained.

    Ids beyond `last_id` have the probability of `last_id`.
    """
    run = runs + 3 * tl.program_id(0)
    indices = tl.arange(0, RUN)
    seed = tl.load(run)
    start = tl.load(run + 1)
    length = tl.load(run + 2)
    token = tl.load(tokens + start + indices, indices < length, 0)
    state = _mix_bits(seed.to(tl.uint64, bitcast=True) + indices.to(tl.uint64) * _GAMMA)
    word = token & _ID_MASK
    is_known = (indices < length) & (word < vocabulary_size)
    probability = tl.load(keep_probabilities + tl.minimum(word, last_id), is_known, 0)
    is_retained = state.to(tl.uint32).to(tl.float64) * 2.0**-32 < probability.to(tl.float64)
    return token, state, is_retained.to(tl.int32)


@triton.jit(do_not_specialize=["last_id", "vocabulary_size"])
def count_retained_tokens(
    tokens, runs, keep_probabilities, last_id, vocabulary_size, counts, RUN: tl.constexpr
):
    """Write to `counts` how many tokens of each run subsampling retains."""
    _, _, retained = _subsample_run(tokens, runs, keep_probabilities, last_id, vocabulary_size, RUN)
    tl.store(counts + tl.program_id(0), tl.sum(retained))


@triton.jit(do_not_specialize=["last_id", "vocabulary_size", "window"])
def sample_windows(
    tokens, runs, keep_probabilities, last_id, vocabulary_size, run_ends, window,
    words, spans, states, RUN: tl.constexpr,
):  # fmt: skip
    """Write the retained `words`, their windows' `spans` to each side, and their random `states`.

    `run_ends` is the cumulative sum of the runs' numbers of retained tokens.
    """
    token, state, retained = _subsample_run(
        tokens, runs, keep_probabilities, last_id, vocabulary_size, RUN
    )
    count = tl.sum(retained)
    position = tl.cumsum(retained) - retained

    # A window does not cross the start of a line, in either direction.
    line_start = tl.associative_scan(tl.where(token < 0, position, 0), 0, _maximum)
    run = runs + 3 * tl.program_id(0)
    next_indices = tl.arange(0, RUN) + 1
    next_token = tl.load(
        tokens + tl.load(run + 1) + next_indices, next_indices < tl.load(run + 2), 0
    )
    count_after_line = tl.where(next_token < 0, count - position - retained, 0)
    line_stop = count - tl.associative_scan(count_after_line, 0, _maximum, reverse=True)

    radius = _draw_below(state, window) + 1
    outputs = tl.load(run_ends + tl.program_id(0)) - count + position
    tl.store(words + outputs, token & _ID_MASK, retained > 0)
    tl.store(spans + 2 * outputs, tl.minimum(position - line_start, radius), retained > 0)
    tl.store(spans + 2 * outputs + 1, tl.minimum(line_stop - position - 1, radius), retained > 0)
    tl.store(states + outputs, state.to(tl.int64, bitcast=True), retained > 0)


@triton.jit(do_not_specialize=["alias_count", "count"])
def draw_negatives(
    states, aliases, alias_count, negatives, count, draws, state_stride, BLOCK: tl.constexpr
):
    """Draw `count` negatives from an alias table: `draws` from every `state_stride`-th state.

    A row of `aliases` holds a threshold, and the ids for draws below it and from it on.
    """
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    state = tl.load(states + indices // draws * state_stride, indices < count, 0)
    state = state.to(tl.uint64, bitcast=True)
    bits = _mix_bits(state + (indices % draws + 1).to(tl.uint64) * _GAMMA)
    row = aliases + 3 * _draw_below(bits, alias_count).to(tl.int64)
    is_alias = bits.to(tl.uint32) >= tl.load(row).to(tl.uint32, bitcast=True)
    tl.store(negatives + indices, tl.load(row + 1 + is_alias.to(tl.int32)), indices < count)
