"""Explicit SIMD for Numba: arithmetic on registers of eight float32 lanes.

LLVM's loop vectorizer cannot keep a block of a matrix product in registers, so the kernels use
these intrinsics instead. The IR is portable: LLVM lowers it to AVX2, NEON or scalar code.

Registers support `+`, `-`, `*` and `/`. In the memory intrinsics, `row` is an integer address from
`get_row_pointer`, and `column` is an offset in elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import intp, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
# Two tiles of accumulators and their operands fill the sixteen registers of AVX2.
TILE_ROWS = 6
FLOAT32_BYTES = 4
CACHE_LINE_FLOATS = 16

# For annotations only: registers exist only inside compiled code.
Register = Any

# The decorator for helpers of inner loops. NumPy's error model has no check for division by zero.
force_inline = njit(forceinline=True, error_model="numpy")

_INT32 = ir.IntType(32)
_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32_VECTOR = ir.VectorType(_INT32, LANES)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)

# A bfloat16 is the upper half of a float32.
_BF16_SHIFT = 16
_BF16_ROUNDING_BIAS = 0x8000

# Shuffle masks of `sum_lanes`. Each round adds the two shuffles of a pair of registers, and so
# halves their number. Only the last round crosses 128-bit boundaries, which is slow.
_REDUCTION_MASKS = [
    ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
]


class _RegisterType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Register")


@register_model(_RegisterType)
def _create_register_model(manager: Any, numba_type: Any) -> Any:
    return models.PrimitiveModel(manager, numba_type, _FLOAT32_VECTOR)


_REGISTER = _RegisterType()


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args)


def _emit_shuffle(builder: Any, left: Any, right: Any, mask: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(_INT32_VECTOR, mask))


def _emit_address(builder: Any, row: Any, column: Any, vector_type: Any = _FLOAT32_VECTOR) -> Any:
    first_element = builder.inttoptr(row, vector_type.element.as_pointer())
    return builder.bitcast(builder.gep(first_element, [column]), vector_type.as_pointer())


def _create_int32_vector(value: int) -> Any:
    return ir.Constant(_INT32_VECTOR, [value] * LANES)


def _infer_operator_type(left: Any, right: Any) -> Any:
    return _REGISTER if left == right == _REGISTER else None


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    """Implement a binary operator on registers with an LLVM instruction."""

    @type_callable(function)
    def get_typer(context: Any) -> Any:
        return _infer_operator_type

    @lower_builtin(function, _REGISTER, _REGISTER)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # `contract` lets LLVM fuse a multiplication with an addition.
        return getattr(builder, instruction)(*args, flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@njit(forceinline=True)
def get_row_pointer(matrix: np.ndarray, row: int) -> int:
    """Return the address of `matrix[row]`.

    Unlike a view, an address is not reference-counted. The caller must keep `matrix` alive.
    """
    return intp(matrix.ctypes.data) + intp(row) * matrix.strides[0]


@intrinsic
def load_f32(typing_context: Any, row: Any, column: Any) -> Any:
    """Load LANES float32 values into a register."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row, column = args
        return builder.load(_emit_address(builder, row, column), align=4)

    return _REGISTER(types.intp, types.intp), generate_code


@intrinsic
def store_f32(typing_context: Any, row: Any, column: Any, value: Any) -> Any:
    """Store a register as LANES float32 values."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, column, value = args
        builder.store(value, _emit_address(builder, row, column), align=4)

    return types.void(types.intp, types.intp, _REGISTER), generate_code


@intrinsic
def load_bf16(typing_context: Any, row: Any, column: Any) -> Any:
    """Load LANES bfloat16 values into a register."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row, column = args
        upper_bits = builder.load(_emit_address(builder, row, column, _INT16_VECTOR), align=2)
        extended = builder.zext(upper_bits, _INT32_VECTOR)
        bits = builder.shl(extended, _create_int32_vector(_BF16_SHIFT))
        return builder.bitcast(bits, _FLOAT32_VECTOR)

    return _REGISTER(types.intp, types.intp), generate_code


@intrinsic
def store_bf16(typing_context: Any, row: Any, column: Any, value: Any) -> Any:
    """Store a register as LANES bfloat16 values, rounded to nearest."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, column, value = args
        bits = builder.bitcast(value, _INT32_VECTOR)
        rounded = builder.add(bits, _create_int32_vector(_BF16_ROUNDING_BIAS))
        shifted = builder.lshr(rounded, _create_int32_vector(_BF16_SHIFT))
        upper_bits = builder.trunc(shifted, _INT16_VECTOR)
        builder.store(upper_bits, _emit_address(builder, row, column, _INT16_VECTOR), align=2)

    return types.void(types.intp, types.intp, _REGISTER), generate_code


@intrinsic
def prefetch_line(typing_context: Any, row: Any, column: Any) -> Any:
    """Prefetch the cache line of a float32 element for writing. An invalid address is ignored."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, column = args
        address = _emit_address(builder, row, column)
        for_writing = _INT32(1)
        max_locality = _INT32(3)
        data_cache = _INT32(1)
        _emit_call(
            builder, "llvm.prefetch", ir.VoidType(), address, for_writing, max_locality, data_cache
        )

    return types.void(types.intp, types.intp), generate_code


@intrinsic
def splat_f32(typing_context: Any, value: Any) -> Any:
    """Return a register with `value` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = builder.insert_element(ir.Constant(_FLOAT32_VECTOR, None), args[0], _INT32(0))
        return _emit_shuffle(builder, vector, vector, [0] * LANES)

    return _REGISTER(types.float32), generate_code


@intrinsic
def get_first_lane(typing_context: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], _INT32(0))

    return types.float32(_REGISTER), generate_code


@intrinsic
def sqrt_lanes(typing_context: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_call(builder, f"llvm.sqrt.v{LANES}f32", _FLOAT32_VECTOR, args[0])

    return _REGISTER(_REGISTER), generate_code


@intrinsic
def clip_lanes(typing_context: Any, value: Any, low: Any, high: Any) -> Any:
    """Clamp each lane to [`low`, `high`]. NaN is preserved, so that divergence is detected."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, low, high = args
        value = builder.select(builder.fcmp_ordered("<", value, low), low, value)
        return builder.select(builder.fcmp_ordered(">", value, high), high, value)

    return _REGISTER(_REGISTER, _REGISTER, _REGISTER), generate_code


@intrinsic
def sum_lanes(typing_context: Any, registers: Any) -> Any:
    """Reduce a tuple of at most LANES registers to one register.

    Lane k of the result is the sum of the lanes of `registers[k]`. Any remaining lanes are zero.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = cgutils.unpack_tuple(builder, args[0])
        sums += [ir.Constant(_FLOAT32_VECTOR, None)] * (LANES - len(sums))
        for low_mask, high_mask in _REDUCTION_MASKS:
            sums = [
                builder.fadd(
                    _emit_shuffle(builder, left, right, low_mask),
                    _emit_shuffle(builder, left, right, high_mask),
                )
                for left, right in zip(sums[::2], sums[1::2], strict=True)
            ]
        return sums[0]

    return _REGISTER(registers), generate_code
