"""Distributed top-k selection among more values than one rank can hold.

The result does not depend on the number of ranks.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..prepared import PreparationContext

_PRIORITY_BITS = 64
_DIGIT_BITS = 16
_RADIX = 1 << _DIGIT_BITS


def pack_priorities(values: np.ndarray, tie_breakers: np.ndarray) -> np.ndarray:
    """Return uint64 priorities that sort by `values` as float32, and then by `tie_breakers`.

    Args:
        values: Non-negative numbers. Their float32 bit patterns sort as the numbers do.
        tie_breakers: Integers, of which the low 32 bits are used.
    """
    value_bits = values.astype(np.float32).view(np.uint32).astype(np.uint64)
    return (value_bits << 32) | tie_breakers.astype(np.uint32)


def find_priority_threshold[Task](
    context: PreparationContext,
    tasks: Sequence[Task],
    compute_priorities: Callable[[Task], np.ndarray],
    count: int,
) -> int:
    """Return the `count`-th highest priority, by radix selection. This is a collective call.

    Args:
        context: Distributes the tasks over the ranks.
        tasks: Together they must have more than `count` priorities.
        compute_priorities: Returns a task's uint64 priorities. It is called once for each digit.
        count: The number of priorities to select.
    """
    prefix = 0  # the digits of the threshold that are known so far
    for shift in reversed(range(0, _PRIORITY_BITS, _DIGIT_BITS)):
        histogram = _count_digits(context, tasks, compute_priorities, prefix, shift)

        # `higher_counts[n]` is the number of candidates that have one of the n highest digits.
        higher_counts = np.append(0, histogram[::-1].cumsum())
        higher_digit_count = int(higher_counts.searchsorted(count)) - 1
        digit = _RADIX - 1 - higher_digit_count

        prefix = (prefix << _DIGIT_BITS) | digit
        count -= higher_counts[higher_digit_count]
    return prefix


def _count_digits[Task](
    context: PreparationContext,
    tasks: Sequence[Task],
    compute_priorities: Callable[[Task], np.ndarray],
    prefix: int,
    shift: int,
) -> np.ndarray:
    """Return a histogram of the digit at bit `shift`, over priorities that start with `prefix`."""
    local_histogram = np.zeros(_RADIX, int)

    def count_task(task: Task) -> None:
        leading_digits = compute_priorities(task) >> shift
        digits = leading_digits[(leading_digits >> _DIGIT_BITS) == prefix] % _RADIX
        local_histogram[:] += np.bincount(digits.astype(int), minlength=_RADIX)

    # One thread per rank, because the tasks update a shared histogram.
    context.communicator.map_distributed(count_task, tasks)
    return context.communicator.all_reduce_sum(local_histogram)
