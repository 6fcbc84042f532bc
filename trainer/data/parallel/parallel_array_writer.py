"""Parallel writing of large arrays.

Each task computes one *segment*: a consecutive part of each of several arrays. Rank 0 allocates the
output files, and all ranks then write their segments at precomputed offsets.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ....sharding.checkpoint.tensor_file import map_tensors, preallocate_tensors, write_tensors
from ....sharding.io.files import preallocate_file, write_at_offset
from ...arrays import Arrays
from ..prepared import PreparationContext
from .array_specs import ArrayRole

# The dtype and the total length of each array.
ArraySizes = Mapping[str, tuple[np.dtype, int]]
# The file of each array, and the byte offset at which the array starts in it.
ArrayLocations = dict[str, tuple[Path, int]]
# Creates the output files for arrays of the given sizes.
Allocator = Callable[[ArraySizes], ArrayLocations]


class Extent(NamedTuple):
    """The size of one array within one segment.

    Attributes:
        dtype: The array's element type.
        length: The number of elements.
        role: How the elements are written.
        item_count: For `ArrayRole.OFFSETS`, the sum of the segment's list lengths.
    """

    dtype: np.dtype
    length: int
    role: ArrayRole = ArrayRole.VALUES
    item_count: int = 0

    @classmethod
    def from_array(cls, values: np.ndarray, role: ArrayRole) -> Self:
        item_count = int(values.sum()) if role is ArrayRole.OFFSETS else 0
        return cls(values.dtype, len(values), role, item_count)


def create_array_allocator(directory: Path) -> Allocator:
    """Return an allocator that stores each array as the raw file `directory/<name>.<dtype>`."""

    def allocate_files(sizes: ArraySizes) -> ArrayLocations:
        locations: ArrayLocations = {}
        for name, (dtype, length) in sizes.items():
            path = directory / f"{name}.{dtype}"
            path.parent.mkdir(exist_ok=True)
            preallocate_file(path, dtype.itemsize * length)
            locations[name] = (path, 0)
        return locations

    return allocate_files


def create_tensor_allocator(path: Path) -> Allocator:
    """Return an allocator that stores all arrays in the safetensors file `path`."""

    def allocate_file(sizes: ArraySizes) -> ArrayLocations:
        byte_offsets = preallocate_tensors(path, sizes)
        return {name: (path, byte_offset) for name, byte_offset in byte_offsets.items()}

    return allocate_file


def write_segments(
    context: PreparationContext,
    extents: Sequence[Mapping[str, Extent]],
    compute_segment: Callable[[int], Arrays],
    allocate: Allocator,
) -> None:
    """Concatenate segments whose sizes are known in advance. This is a collective call.

    Args:
        context: Distributes the segments over the ranks.
        extents: For each segment, the extent of each of its arrays.
        compute_segment: Returns the arrays of the segment with the given index.
        allocate: Creates the output files.
    """
    dtypes: dict[str, np.dtype] = {}
    lengths = Counter[str]()
    item_counts = Counter[str]()
    # For each segment and array, the numbers of elements and of list items that precede it.
    starts: list[dict[str, tuple[int, int]]] = []
    for segment_extents in extents:
        starts.append({name: (lengths[name], item_counts[name]) for name in segment_extents})
        for name, extent in segment_extents.items():
            dtypes[name] = extent.dtype
            lengths[name] += extent.length
            item_counts[name] += extent.item_count

    sizes = {name: (dtype, lengths[name]) for name, dtype in dtypes.items()}
    locations = context.communicator.run_on_rank_zero(lambda: allocate(sizes))

    def write_segment(index: int) -> None:
        for name, values in compute_segment(index).items():
            extent = extents[index][name]
            assert (values.dtype, len(values)) == (dtypes[name], extent.length)

            path, byte_offset = locations[name]
            first_element, first_item = starts[index][name]
            if extent.role is ArrayRole.OFFSETS:
                output = values.cumsum() + first_item
            else:
                output = np.ascontiguousarray(values)
            write_at_offset(path, byte_offset + first_element * values.itemsize, output.data)

    context.map_tasks(write_segment, range(len(extents)))


def collect_segments[Task](
    context: PreparationContext,
    tasks: Sequence[Task],
    compute_segment: Callable[[Task], Arrays],
    allocate: Allocator,
    offset_arrays: Collection[str] = (),
) -> None:
    """Concatenate segments whose sizes are not known in advance. This is a collective call.

    The segments are spilled to the scratch directory until all their sizes are known.

    Args:
        context: Distributes the tasks over the ranks.
        tasks: One task for each segment, in output order. There must be at least one.
        compute_segment: Returns the arrays of a task's segment.
        allocate: Creates the output files.
        offset_arrays: The names of the arrays that have `ArrayRole.OFFSETS`.
    """

    def get_role(name: str) -> ArrayRole:
        return ArrayRole.OFFSETS if name in offset_arrays else ArrayRole.VALUES

    def spill_segment(task: Task) -> tuple[Path, dict[str, Extent]]:
        path = context.scratch_directory / uuid.uuid4().hex
        arrays = compute_segment(task)
        write_tensors(path, arrays)
        return path, {name: Extent.from_array(arrays[name], get_role(name)) for name in arrays}

    paths, extents = zip(*context.map_tasks(spill_segment, tasks), strict=True)
    write_segments(context, extents, lambda index: map_tensors(paths[index]), allocate)
