"""Writing fastText's binary model format, version 12.

The file holds the training arguments, the dictionary, the input matrix (word rows, then n-gram
rows) and the output matrix. All numbers are little-endian.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from ...sharding.comm.communicator import Communicator
from ...sharding.comm.shared_files import append_in_rank_order
from ...sharding.errors import UserError
from ..arrays import iterate_id_blocks
from ..data.readers.word2vec import FASTTEXT_MAGIC
from ..features.key_files import read_total_counts
from .matrix import KeyedMatrix
from .output import Output
from .vectors import SubwordVectors
from .views import CompactedMatrix

_FORMAT_VERSION = 12
_LOSS_CODES = {"hs": 1, "ns": 2}
_ARCHITECTURE_CODES = {"cbow": 1, "skipgram": 2}
_WORD_NGRAMS = 1  # fastText's default for -wordNgrams
_LR_UPDATE_RATE = 100  # fastText's default for -lrUpdateRate
_NOT_PRUNED = -1
_FLOAT32_BYTES = 4

_IdMapping = Callable[[np.ndarray], np.ndarray]


def write_fasttext(words: KeyedMatrix, output: Output) -> None:
    """Write a model that fastText can load. Collective.

    Args:
        words: The `SubwordVectors` of a fasttext run, or a `CompactedMatrix` of them.
        output: The file to write.
    """
    writer = _FastTextWriter(words, output.communicator)
    with output.stage_file() as temporary_path:
        writer.write_dictionary(temporary_path)
        writer.write_input_matrix(temporary_path)
        writer.write_output_matrix(temporary_path)


class _FastTextWriter:
    """Appends the sections of a fastText model to a file, each rank its partition of the rows."""

    def __init__(self, words: KeyedMatrix, communicator: Communicator) -> None:
        source = words
        self._to_source_ids: _IdMapping = np.asarray
        if isinstance(words, CompactedMatrix):
            source = words.source
            self._to_source_ids = words.to_source_ids
        if not isinstance(source, SubwordVectors):
            raise UserError(
                "The format fasttext needs the word vectors of a fasttext run, without --dim or "
                "--normalize. Choose another --format."
            )

        self._words = words
        self._communicator = communicator
        self._checkpoint = source.checkpoint
        self._config = source.state.config
        self._data_summary = source.state.data
        self._checkpoint.verify_files(communicator=communicator)

    def write_dictionary(self, path: Path) -> None:
        """Append the training arguments, and each word with its count."""
        word_count = len(self._words)
        label_count = 0
        entry_count = word_count + label_count
        token_count = self._data_summary.examples["train"]
        header = struct.pack(
            "<3i2q", entry_count, word_count, label_count, token_count, _NOT_PRUNED
        )
        self._append_section(path, self._pack_arguments() + header, self._pack_dictionary_entries())

    def write_input_matrix(self, path: Path) -> None:
        word_count = len(self._words)
        bucket_count = self._config["model"]["subwords"]["buckets"]
        header = self._pack_matrix_header(word_count + bucket_count)
        self._append_section(
            path, header, self._pack_rows("words", word_count, self._to_source_ids)
        )
        self._append_section(path, b"", self._pack_rows("ngrams", bucket_count, np.asarray))

    def write_output_matrix(self, path: Path) -> None:
        word_count = len(self._words)
        header = self._pack_matrix_header(word_count)
        if self._config["model"]["loss"] != "hs":
            rows = self._pack_rows("contexts", word_count, self._to_source_ids)
            self._append_section(path, header, rows)
            return

        # fastText numbers the Huffman tree's inner nodes in the reverse order, from the least
        # frequent one, and its matrix has one more row than there are nodes.
        node_count = word_count - 1
        rows = self._pack_rows("nodes", node_count, lambda ids: node_count - 1 - ids)
        self._append_section(path, header, rows)
        unused_row = bytes(_FLOAT32_BYTES * self._words.dim)
        self._append_section(path, unused_row, [])

    def _append_section(self, path: Path, header: bytes, local_chunks: Iterable[bytes]) -> None:
        """Append `header` once, and then every rank's chunks in rank order."""
        with (
            append_in_rank_order(self._communicator, path) as local_path,
            local_path.open("ab") as file,
        ):
            if self._communicator.is_rank_zero:
                file.write(header)
            file.writelines(local_chunks)

    def _pack_arguments(self) -> bytes:
        data = self._config["data"]
        model = self._config["model"]
        subwords = model["subwords"]
        return struct.pack(
            "<14id",
            FASTTEXT_MAGIC,
            _FORMAT_VERSION,
            model["dim"],
            model["window"],
            self._config["train"]["epochs"],
            data["min_count"],
            model["negatives"],
            _WORD_NGRAMS,
            _LOSS_CODES[model["loss"]],
            _ARCHITECTURE_CODES[model["architecture"]],
            subwords["buckets"],
            subwords["min_n"],
            subwords["max_n"],
            _LR_UPDATE_RATE,
            data["sample"],
        )

    def _pack_dictionary_entries(self) -> Iterator[bytes]:
        all_counts = read_total_counts(
            self._checkpoint.path / self._data_summary.key_files["words"]
        )
        for ids in iterate_id_blocks(len(self._words), self._words.dim, self._communicator):
            keys = self._words.get_keys(ids).to_pylist()
            counts = all_counts[self._to_source_ids(ids)].tolist()
            for key, count in zip(keys, counts, strict=True):
                if "\0" in key:
                    raise UserError(
                        f"The key {key!r} contains a NUL character, which the format fasttext "
                        "cannot hold."
                    )
                # A terminating NUL, the count, and the entry type, which is 0 for a word.
                yield key.encode() + struct.pack("<xqx", max(int(count), 1))

    def _pack_matrix_header(self, row_count: int) -> bytes:
        is_quantized = False
        return struct.pack("<?2q", is_quantized, row_count, self._words.dim)

    def _pack_rows(self, table: str, row_count: int, to_table_ids: _IdMapping) -> Iterator[bytes]:
        """Yield this rank's rows, where `to_table_ids` maps the file's row numbers to ids."""
        for row_numbers in iterate_id_blocks(row_count, self._words.dim, self._communicator):
            yield self._checkpoint.read_rows(table, to_table_ids(row_numbers)).tobytes()
