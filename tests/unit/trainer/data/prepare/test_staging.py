"""An interrupted preparation resumes from the parts that it has staged."""

from collections import Counter

import pytest

from shardvec.trainer.data.prepare import staging
from tests.prepared_data import (
    format_csv,
    generate_multipart_table,
    prepare_multipart_log,
    write_input,
)
from tests.small_limits import use_small_limits

PARTS_BEFORE_INTERRUPT = 6


class InterruptingChunkWriter:
    """Wraps `staging._write_chunks` to record the staged parts, and to interrupt staging once."""

    def __init__(self):
        self.part_names = []
        self._write_chunks = staging._write_chunks
        self._has_interrupted = False

    def __call__(self, path_prefix, *arguments):
        if len(self.part_names) == PARTS_BEFORE_INTERRUPT and not self._has_interrupted:
            self._has_interrupted = True
            raise KeyboardInterrupt
        self.part_names.append(path_prefix.name)
        return self._write_chunks(path_prefix, *arguments)


def test_resumed_preparation_restages_only_the_truncated_part(tmp_path, monkeypatch):
    path = write_input(tmp_path / "log.csv", format_csv(generate_multipart_table()))
    expected = prepare_multipart_log(path, tmp_path / "uninterrupted").summary
    writer = InterruptingChunkWriter()
    monkeypatch.setattr(staging, "_write_chunks", writer)

    with use_small_limits():
        with pytest.raises(KeyboardInterrupt):
            prepare_multipart_log(path, tmp_path, "train.threads=1")

        truncated_part = writer.part_names[2]
        (chunk_path,) = tmp_path.glob(f"prepared/*/scratch/staged/{truncated_part}.0.arrow")
        chunk_path.write_bytes(chunk_path.read_bytes()[:-9])

        actual = prepare_multipart_log(path, tmp_path, "train.threads=1").summary

    assert actual.digests == expected.digests
    assert len(writer.part_names) > PARTS_BEFORE_INTERRUPT + 2
    restaged_parts = [name for name, count in Counter(writer.part_names).items() if count > 1]
    assert restaged_parts == [truncated_part]
