"""The random draws of word models: subsampling, window sizes and negatives.

Each draw is a hash of the epoch's key and the token's position in the corpus, so it does not
depend on the rank or thread that makes it.
"""

import numpy as np
from numba import njit, uint64

from ...ids import ID_MASK, LINE_START_FLAG

SPLITMIX_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # the increment of SplitMix64's state

# The columns of an alias table.
_THRESHOLD = 0
_VALUE = 1
_ALIAS = 2
ALIAS_TABLE_COLUMNS = 3


@njit(forceinline=True)
def mix_bits(state: np.uint64) -> np.uint64:
    """Apply the output function of SplitMix64."""
    state = (state ^ (state >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> uint64(27))) * uint64(0x94D049BB133111EB)
    return state ^ (state >> uint64(31))


@njit(forceinline=True)
def draw_integer(bits: np.uint64, bound: int) -> np.uint64:
    """Map the upper 32 of the random `bits` to an integer in [0, `bound`)."""
    return ((bits >> uint64(32)) * uint64(bound)) >> uint64(32)


@njit(nogil=True, cache=True)
def sample_windows(
    tokens: np.ndarray,
    runs: np.ndarray,
    key: np.uint64,
    keep_probabilities: np.ndarray,
    vocabulary_size: int,
    window: int,
    words: np.ndarray,
    spans: np.ndarray,
    states: np.ndarray,
) -> int:
    """Subsample runs of tokens, and draw a context window for each retained token.

    A window never crosses the boundary of a line or of a run.

    Args:
        tokens: uint32. The corpus, encoded as `trainer.ids` describes.
        runs: [runs, 2]. The start and stop of each range of `tokens` to sample.
        key: The epoch's random key.
        keep_probabilities: By id. The last entry applies to all higher ids too.
        vocabulary_size: Ids from this one on stand for rare words, which are always dropped.
        window: The maximum number of context words on each side.
        words: Output, uint32 [capacity]. The ids of the retained tokens.
        spans: Output, uint16 [capacity, 2]. The number of context words before and after each.
        states: Output, uint64 [capacity]. A random state for each.

    Returns:
        The number of retained tokens, which is the number of valid entries in each output.
    """
    count = 0
    last_id = uint64(len(keep_probabilities) - 1)
    for run in range(len(runs)):
        available = 0  # the retained tokens that precede this one in its line
        for position in range(runs[run, 0], runs[run, 1]):
            token = tokens[uint64(position)]
            word = uint64(token & ID_MASK)
            state = mix_bits(key + uint64(position) * SPLITMIX_GAMMA)

            # Branches would be unpredictable here, so conditions are applied by arithmetic. Every
            # token is written, and a dropped one is overwritten by the next.
            available *= token < LINE_START_FLAG
            index = uint64(count)
            words[index] = word
            states[index] = state
            spans[index, 0] = min(available, window)
            uniform = np.uint32(state) * 2.0**-32
            probability = keep_probabilities[min(word, last_id)] * (word < uint64(vocabulary_size))
            is_retained = uniform < probability
            count += is_retained
            available += is_retained

    available = 0  # the retained tokens that follow this one in its line
    for i in range(count - 1, -1, -1):
        radius = np.intp(draw_integer(states[i], window)) + 1
        preceding = spans[i, 0]
        spans[i, 0] = min(preceding, radius)
        spans[i, 1] = min(available, radius)
        available = (available + 1) * (preceding > 0)
    return count


@njit(cache=True)
def build_alias_table(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Build Walker's alias table, for drawing `values` in proportion to `weights`.

    Returns:
        uint32 [len(values), 3]. Each row is a bucket: (threshold, value, alias). A draw selects a
        bucket uniformly. It yields the value if a random uint32 is below the threshold, and
        otherwise the alias.
    """
    mass = weights * (len(weights) / weights.sum())
    table = np.empty((len(mass), ALIAS_TABLE_COLUMNS), np.uint32)

    # Two stacks share one array: underfull buckets from the front, overfull ones from the back.
    stacks = np.empty(len(mass), np.intp)
    underfull_stop = 0
    overfull_start = len(mass)
    for bucket in range(len(mass)):
        table[bucket, _THRESHOLD] = 0
        table[bucket, _VALUE] = values[bucket]
        table[bucket, _ALIAS] = values[bucket]
        if mass[bucket] < 1:
            stacks[underfull_stop] = bucket
            underfull_stop += 1
        else:
            overfull_start -= 1
            stacks[overfull_start] = bucket

    while underfull_stop > 0 and overfull_start < len(mass):
        bucket = stacks[underfull_stop - 1]
        donor = stacks[overfull_start]
        table[bucket, _THRESHOLD] = mass[bucket] * (2**32 - 1)
        table[bucket, _ALIAS] = values[donor]
        mass[donor] -= 1 - mass[bucket]
        if mass[donor] < 1:
            stacks[underfull_stop - 1] = donor
            overfull_start += 1
        else:
            underfull_stop -= 1
    return table


@njit(nogil=True, cache=True)
def draw_outputs(
    words: np.ndarray,
    states: np.ndarray,
    positives: np.ndarray,
    noise_table: np.ndarray,
    negative_count: int,
    outputs: np.ndarray,
) -> None:
    """Draw the output slots of each window for negative sampling.

    Args:
        words: [windows]. Each center word, as an index into `positives`.
        states: uint64 [windows]. The random states from `sample_windows`.
        positives: The output slot of each word.
        noise_table: An alias table of slots, or a single column of slots to draw from uniformly.
        negative_count: The number of negatives per window.
        outputs: Output, [windows, width]. Each row receives the positive, then the negatives, and
            is padded with the positive.
    """
    for i in range(len(words)):
        positive = positives[words[i]]
        outputs[i, 0] = positive
        for k in range(1, negative_count + 1):
            bits = mix_bits(states[i] + uint64(k) * SPLITMIX_GAMMA)
            bucket = draw_integer(bits, len(noise_table))
            if noise_table.shape[1] > 1:
                is_alias = np.uint32(bits) >= noise_table[bucket, _THRESHOLD]
                column = _VALUE + is_alias  # a branch would be unpredictable
            else:
                column = 0
            outputs[i, k] = noise_table[bucket, uint64(column)]
        for k in range(negative_count + 1, outputs.shape[1]):
            outputs[i, k] = positive
