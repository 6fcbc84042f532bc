"""A fused softmax kernel, which makes all passes over a row of scores while it is in the cache."""

from typing import Any

import numpy as np
from numba import float32, int32, njit, prange, types
from numba.extending import intrinsic

# Base 2. Smaller probabilities would make the gradients denormal, which is slow.
_MIN_EXPONENT = np.float32(-60)
_LOG2_E = 1.442695041
_LN_2 = 0.6931471806

# The layout of a float32.
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23
_SIGN_SHIFT = 31
_MAGNITUDE_MASK = 0x7FFFFFFF


@intrinsic
def _bitcast_to_float(typing_context: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(types.float32))

    return types.float32(types.int32), generate_code


@njit(forceinline=True, fastmath=True)
def _approximate_exp(value: np.float32) -> np.float32:
    """Evaluate exp for `value` <= 0, to seven digits. Unlike libm's, it can be vectorized."""
    exponent = max(value * float32(_LOG2_E), _MIN_EXPONENT)
    rounded = np.floor(exponent + float32(0.5))
    remainder = (exponent - rounded) * float32(_LN_2)

    # exp(value) = 2**rounded * exp(remainder), with a Taylor series for the second factor.
    series = float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * remainder + float32(coefficient)
    power_bits = int32((int32(rounded) + int32(_EXPONENT_BIAS)) << int32(_MANTISSA_BITS))
    return series * _bitcast_to_float(power_bits)


@njit(parallel=True, cache=True, fastmath=True, error_model="numpy")
def exponentiate_scores(
    scores: np.ndarray, biases: np.ndarray, maxima: np.ndarray, sums: np.ndarray
) -> None:
    """Replace each score with `exp(score + bias - maximum)`, the numerator of its softmax.

    Args:
        scores: float32 [groups, rows, columns]. Overwritten.
        biases: float32 [groups, columns].
        maxima: Output, [groups, rows]. The maximum of `score + bias` in each row.
        sums: Output, [groups, rows]. The sum of each row's results.
    """
    for flat_index in prange(maxima.size):
        group = flat_index // scores.shape[1]
        row_index = flat_index % scores.shape[1]
        row = scores[group, row_index]
        bias = biases[group]
        total = float32(0)
        bits = row.view(np.int32)
        max_key = int32(-(2**31))

        for column in range(len(row)):
            row[column] += bias[column]

        # LLVM vectorizes a maximum of integers. Inverting the magnitude bits of negative floats
        # gives integer keys in the same order, and the same operation converts a key back.
        for column in range(len(row)):
            key = int32(bits[column] ^ ((bits[column] >> _SIGN_SHIFT) & _MAGNITUDE_MASK))
            max_key = max(max_key, key)
        maximum = _bitcast_to_float(int32(max_key ^ ((max_key >> _SIGN_SHIFT) & _MAGNITUDE_MASK)))

        for column in range(len(row)):
            row[column] = _approximate_exp(row[column] - maximum)
            total += row[column]
        maxima[group, row_index] = maximum
        sums[group, row_index] = total
