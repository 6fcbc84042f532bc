"""The roles of the arrays that preparation handles."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple


class ArrayRole(Enum):
    """How an array is treated when its segments are concatenated into the output."""

    # Concatenated unchanged.
    VALUES = "values"
    # The int64 end offsets of variable-length lists. A segment holds the lists' lengths, which do
    # not depend on the segment's position, and the output holds their cumulative sum.
    OFFSETS = "offsets"
    # Used only during preparation, and absent from the output.
    TEMPORARY = "temporary"


class ArraySpec(NamedTuple):
    """The role of an array, and how its elements belong to rows.

    Attributes:
        role: How the array is written.
        offsets_array: The name of the array that divides this one into one list per row, or None
            if this array has one element per row.
    """

    role: ArrayRole = ArrayRole.VALUES
    offsets_array: str | None = None


# Specs by array name. An array that is not listed has `DEFAULT_SPEC`.
ArraySpecs = Mapping[str, ArraySpec]

DEFAULT_SPEC = ArraySpec()


def get_offsets_name(array: str) -> str:
    """Return the name under which the end offsets of the lists in `array` are stored."""
    return f"{array}-ends"


def describe_list_arrays(array: str) -> dict[str, ArraySpec]:
    """Return the specs of an `array` that holds one list per row, and of its offsets."""
    offsets_array = get_offsets_name(array)
    return {
        array: ArraySpec(offsets_array=offsets_array),
        offsets_array: ArraySpec(ArrayRole.OFFSETS),
    }
