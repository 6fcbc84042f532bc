"""Tables in the format of torch.distributed.checkpoint (DCP), under TorchRec's tensor names."""

import io
import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ..comm.communicator import Communicator
from ..errors import UserError

METADATA_FILE = ".metadata"
# Matches the weight of an EmbeddingBagCollection or EmbeddingCollection, and captures its table.
_TABLE_NAME_PATTERN = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.(.+)\.weight$")


class TableExport(NamedTuple):
    """A table to export.

    Attributes:
        shape: The row count and dimension of the whole table.
        blocks: The ranges of rows that this rank writes.
        read_rows: Maps ids of shape `[n]` to float32 rows of shape `[n, dim]`.
    """

    shape: tuple[int, int]
    blocks: Sequence[range]
    read_rows: Callable[[np.ndarray], np.ndarray]


def write_tables(
    directory: Path, tables: Mapping[str, TableExport], communicator: Communicator
) -> None:
    """Write `tables` as the state dict of an EmbeddingBagCollection.

    Every rank must call this, and holds one block in memory at a time.
    """
    tables_by_key = {f"embedding_bags.{name}.weight": table for name, table in tables.items()}
    # DCP warns when it runs in a single process, and when the directory exists.
    with warnings.catch_warnings(action="ignore"):
        planner = _StreamingSavePlanner(tables_by_key)
        writer = dcp.FileSystemWriter(
            directory, single_file_per_rank=False, per_thread_copy_ahead=0
        )
        dcp.save({}, storage_writer=writer, planner=planner, no_dist=communicator.size == 1)


class _StreamingSavePlanner(dcp.DefaultSavePlanner):
    """Reads each block when DCP is about to write it, instead of taking a complete state dict."""

    def __init__(self, tables_by_key: Mapping[str, TableExport]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tables_by_key = tables_by_key

    def create_local_plan(self) -> dcp.SavePlan:
        write_items = [
            _create_write_item(key, table.shape, block)
            for key, table in self._tables_by_key.items()
            for block in table.blocks
        ]
        return dcp.SavePlan(write_items)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        assert write_item.tensor_data
        chunk = write_item.tensor_data.chunk
        ids = chunk.offsets[0] + np.arange(chunk.sizes[0])
        table = self._tables_by_key[write_item.index.fqn]
        return torch.from_numpy(table.read_rows(ids))


def _create_write_item(key: str, table_shape: tuple[int, int], block: range) -> dcp.WriteItem:
    offsets = torch.Size([block.start, 0])
    sizes = torch.Size([len(block), table_shape[1]])
    tensor_data = TensorWriteData(
        chunk=dcp.ChunkStorageMetadata(offsets, sizes),
        properties=TensorProperties(torch.float32),
        size=torch.Size(table_shape),
    )
    return dcp.WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=tensor_data)


class _PickleStub:
    """Replaces each class and function that a pickle names. It records data and runs no code."""

    def __new__(cls, *arguments: Any) -> Any:
        stub = super().__new__(cls)
        stub.__dict__["arguments"] = arguments
        return stub

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


class _RestrictedUnpickler(pickle.Unpickler):
    """Reads untrusted DCP metadata without importing anything that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name == "Size":
            return tuple
        return _PickleStub


class _StoredChunk(NamedTuple):
    offsets: tuple[int, ...]  # The chunk's first row and first column in its table.
    storage_info: Any  # DCP's record of the chunk's `relative_path`, byte `offset` and `length`.


class DcpTableReader:
    """Reads the tables from the DCP checkpoint of any TorchRec model, however it was sharded.

    Attributes:
        shapes: The row count and dimension of each table, by name.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.shapes: dict[str, tuple[int, int]] = {}
        self._chunks: dict[str, list[_StoredChunk]] = {}
        try:
            self._read_metadata()
        except Exception as error:  # A corrupt pickle can raise any exception.
            raise UserError(f"{directory / METADATA_FILE} cannot be read: {error}") from None
        if not self.shapes:
            raise UserError(f"{directory} has no tensor named like embedding_bags.NAME.weight.")

    def iterate_blocks(
        self, table: str, communicator: Communicator
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield this rank's blocks of `table`, which are assigned to ranks round-robin.

        Each block is the index of its first row, and float32 rows of shape `[n, dim]`.
        """
        chunks = sorted(self._chunks[table], key=lambda chunk: chunk.offsets)
        chunks_by_first_row = groupby(chunks, key=lambda chunk: chunk.offsets[0])
        for block_index, (first_row, column_chunks) in enumerate(chunks_by_first_row):
            if block_index % communicator.size == communicator.rank:
                yield first_row, self._load_block(column_chunks)

    def _read_metadata(self) -> None:
        pickled_metadata = (self._directory / METADATA_FILE).read_bytes()
        metadata = _RestrictedUnpickler(io.BytesIO(pickled_metadata)).load()
        for index, storage_info in metadata.storage_data.items():
            match = _TABLE_NAME_PATTERN.search(index.fqn)
            if match:
                table = match[1]
                self.shapes[table] = metadata.state_dict_metadata[index.fqn].size
                self._chunks.setdefault(table, []).append(_StoredChunk(index.offset, storage_info))

    def _load_block(self, column_chunks: Iterable[_StoredChunk]) -> np.ndarray:
        """Concatenate the chunks into which column-wise sharding has split a range of rows."""
        block = torch.cat([self._load_chunk(chunk) for chunk in column_chunks], dim=1)
        return block.float().numpy()

    def _load_chunk(self, chunk: _StoredChunk) -> torch.Tensor:
        storage_info = chunk.storage_info
        # Only the file name is used, so the metadata cannot refer outside the directory.
        path = self._directory / Path(storage_info.relative_path).name
        with path.open("rb") as file:
            file.seek(storage_info.offset)
            try:
                buffer = io.BytesIO(file.read(storage_info.length))
                return torch.load(buffer, map_location="cpu", weights_only=True).detach()
            except Exception:
                raise UserError(
                    f"{path} is damaged, or contains something other than tensors."
                ) from None
