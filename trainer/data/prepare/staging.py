"""Staging: parsing and encoding the raw files into chunks, part by part and on all ranks.

A part is a byte range of a large file, or several small files. Each staged part is recorded in a
manifest, so a preparation that was killed resumes with the remaining parts.
"""

import json
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ....sharding.checkpoint.tensor_file import compute_crc32
from ....sharding.errors import UserError
from ...features.feature_set import CodedBlock
from ..parallel.array_specs import DEFAULT_SPEC, ArrayRole, ArraySpecs
from ..parallel.arrow_files import write_columns
from ..parallel.chunk import Chunk, get_keys_column
from ..prepared import PreparationContext
from ..readers.bad_rows import BadRowCounter
from ..readers.spans import IncompleteRowError, Part

log = logging.getLogger(__name__)

# A batch of encoded rows. Its arrays are stored, and its integers are summed in `Chunk.counters`.
Block = Mapping[str, np.ndarray | CodedBlock | int]

STAGING_DIRECTORY = (
    "staged"  # the subdirectory of the scratch directory that survives an interruption
)
CHUNK_BYTES = 64 << 20
_PARTS_PER_WORKER = 8  # in one round, after which the ranks synchronize


@dataclass(frozen=True)
class Encoder:
    """Turns parts into blocks.

    Attributes:
        encode_part: Takes a part, a counter for its bad rows, and a number of background threads,
            which may be 0. Yields the part's blocks.
        coded_tables: The table of each array that is encoded as a `CodedBlock`.
        specs: The specs of the blocks' arrays.
    """

    encode_part: Callable[[Part, BadRowCounter, int], Iterator[Block]]
    coded_tables: Mapping[str, str]
    specs: ArraySpecs


class _PartManifest(BaseModel):
    """The result of staging one part."""

    chunks: list[Chunk]
    bad_row_count: int
    ends_inside_row: bool  # the part ends in a quoted cell, so its file cannot be split there


def stage_parts(
    context: PreparationContext,
    split: str,
    parts: Sequence[Part],
    encoder: Encoder,
    bad_rows: BadRowCounter,
) -> list[Chunk]:
    """Encode `parts` in parallel, and return their chunks in order. This is a collective call.

    It raises the same error as one process would that read all parts sequentially.

    Args:
        context: Distributes the parts over the ranks.
        split: The key of `context.files` that lists the parts' files.
        parts: The parts, in file order.
        encoder: Encodes each part.
        bad_rows: Receives the count of the rows that were skipped.
    """
    round_size = context.communicator.size * context.worker_count * _PARTS_PER_WORKER
    pending_parts = deque(parts)
    chunks: list[Chunk] = []
    part_index = 0

    def try_stage_part(round_parts: Sequence[Part], index: int) -> _PartManifest | None:
        thread_count = _choose_thread_count(context, len(round_parts))
        try:
            return _stage_part(context, split, round_parts[index], encoder, bad_rows, thread_count)
        except UserError:
            # Only the first part of a round is certain to start at a row boundary, and to have the
            # count of all preceding bad rows. An error in any other part may be spurious.
            if index == 0:
                raise
            return None

    while pending_parts:
        round_parts = list(islice(pending_parts, round_size))
        manifests = context.map_tasks(partial(try_stage_part, round_parts), range(len(round_parts)))

        for manifest in manifests:
            if manifest is None or _exceeds_budget(bad_rows, manifest):
                break  # the part is retried as the first of the next round, which reports its error
            if manifest.ends_inside_row:
                _extend_first_part(pending_parts)
                break

            pending_parts.popleft()
            for chunk in manifest.chunks:
                chunks.append(chunk.model_copy(update={"part_index": part_index}))
            bad_rows.count += manifest.bad_row_count
            part_index += 1
        log.debug("Staged %d part(s) of %s; %d remain", part_index, split, len(pending_parts))
    return chunks


def _choose_thread_count(context: PreparationContext, part_count: int) -> int:
    """Return the number of background threads for each part of a round of `part_count` parts."""
    concurrent_parts = min(math.ceil(part_count / context.communicator.size), context.worker_count)
    if concurrent_parts > 1 and context.thread_count <= concurrent_parts:
        return 0  # the workers alone occupy all threads
    return context.thread_count // concurrent_parts


def _exceeds_budget(bad_rows: BadRowCounter, manifest: _PartManifest) -> bool:
    return bad_rows.count + manifest.bad_row_count > bad_rows.budget


def _extend_first_part(pending_parts: deque[Part]) -> None:
    """Extend the first part to the end of its file, in place of that file's other parts."""
    span = pending_parts.popleft()[0]
    while pending_parts and pending_parts[0][0].path == span.path:
        pending_parts.popleft()
    pending_parts.appendleft((span._replace(stop=None),))


def _stage_part(
    context: PreparationContext,
    split: str,
    part: Part,
    encoder: Encoder,
    previous_bad_rows: BadRowCounter,
    thread_count: int,
) -> _PartManifest:
    """Write the chunks and the manifest of `part`, unless an earlier attempt has written them."""
    span = part[0]
    file_index = context.files[split].index(span.path)
    path_prefix = (
        context.scratch_directory
        / STAGING_DIRECTORY
        / f"{split}-{file_index}-{span.start}-{span.stop}"
    )
    manifest_path = path_prefix.with_suffix(".json")

    manifest = _read_valid_manifest(manifest_path)
    if manifest is not None and not _exceeds_budget(previous_bad_rows, manifest):
        return manifest

    bad_rows = BadRowCounter(previous_bad_rows.budget, previous_bad_rows.count)
    try:
        blocks = encoder.encode_part(part, bad_rows, thread_count)
        chunks = list(_write_chunks(path_prefix, split, blocks, encoder))
        ends_inside_row = False
    except IncompleteRowError:
        chunks = []
        ends_inside_row = True

    manifest = _PartManifest(
        chunks=chunks,
        bad_row_count=bad_rows.count - previous_bad_rows.count,
        ends_inside_row=ends_inside_row,
    )
    manifest_path.write_text(manifest.model_dump_json(), encoding="utf-8")
    return manifest


def _read_valid_manifest(path: Path) -> _PartManifest | None:
    """Return None if the manifest or any of its chunks is missing or damaged.

    Chunks are verified here rather than synced when written, which would slow every preparation.
    """
    with suppress(OSError, ValueError):
        manifest = _PartManifest.model_validate(json.loads(path.read_bytes()))
        if all(compute_crc32(chunk.path) == chunk.crc32 for chunk in manifest.chunks):
            return manifest
    return None


def _write_chunks(
    path_prefix: Path, split: str, blocks: Iterator[Block], encoder: Encoder
) -> Iterator[Chunk]:
    """Group `blocks` into chunks of about `CHUNK_BYTES`, and write each to a numbered file."""
    for chunk_index in count():
        buffer = _ChunkBuffer(encoder)
        for block in blocks:
            buffer.add_block(block)
            if buffer.byte_count >= CHUNK_BYTES:
                break
        if buffer.is_empty:
            return
        yield buffer.write_chunk(path_prefix.with_suffix(f".{chunk_index}.arrow"), split)


class _ChunkBuffer:
    """Accumulates the blocks of one chunk in memory."""

    def __init__(self, encoder: Encoder) -> None:
        self.byte_count = 0
        self._encoder = encoder
        self._arrays = defaultdict[str, list[np.ndarray]](list)
        self._keys = defaultdict[str, list[pa.Array]](list)
        self._key_counts = Counter[str]()
        self._counters = Counter[str]()

    @property
    def is_empty(self) -> bool:
        return not self._arrays and not self._counters

    def add_block(self, block: Block) -> None:
        for name, value in block.items():
            if isinstance(value, int):
                self._counters[name] += value
            elif isinstance(value, CodedBlock):
                self._add_coded_array(name, value)
            else:
                self._add_array(name, value)

    def write_chunk(self, path: Path, split: str) -> Chunk:
        """Write the blocks to `path`, and release them."""
        specs = {name: spec for name, spec in self._encoder.specs.items() if name in self._arrays}
        write_columns(path, self._pop_columns())
        return Chunk(
            path=path,
            split=split,
            part_index=0,  # set by `stage_parts`, once the preceding parts are final
            key_counts=self._key_counts,
            specs=specs,
            counters=self._counters,
            crc32=compute_crc32(path),
        )

    def _add_array(self, name: str, values: np.ndarray) -> None:
        self.byte_count += values.nbytes
        if self._encoder.specs.get(name, DEFAULT_SPEC).role is ArrayRole.OFFSETS:
            values = np.diff(values, prepend=0)
        self._arrays[name].append(values)

    def _add_coded_array(self, name: str, coded: CodedBlock) -> None:
        """Append the block's keys to its table's, and shift its codes accordingly."""
        table = self._encoder.coded_tables[name]
        self._add_array(name, coded.codes + np.uint32(self._key_counts[table]))

        # The code after a block's last key stands for a missing value, so it gets a null key.
        keys = coded.keys.cast(pa.large_string())
        self._keys[table] += [keys, pa.nulls(1, keys.type)]
        self._key_counts[table] += len(keys) + 1
        self.byte_count += keys.nbytes

    def _pop_columns(self) -> dict[str, pa.Array | np.ndarray]:
        """Concatenate the blocks. Each column's blocks are freed before the next is copied."""
        columns: dict[str, pa.Array | np.ndarray] = {}
        for name in list(self._arrays):
            columns[name] = np.concatenate(self._arrays.pop(name))
        for table in list(self._keys):
            columns[get_keys_column(table)] = pa.concat_arrays(self._keys.pop(table))
        return columns
