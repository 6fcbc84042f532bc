"""Limits so low that small data is split into many parts, chunks, buckets, blocks and files."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

_LIMITS = {
    "trainer.data.readers.spans.MIN_PART_BYTES": 9000,
    "trainer.data.readers.spans._TARGET_PART_COUNT": 10**6,
    "trainer.data.readers.text.BLOCK_CHARS": 4000,
    "trainer.data.prepare.staging.CHUNK_BYTES": 5000,
    "trainer.data.vocabulary.merging.MIN_BUCKET_ENTRIES": 40,
    "trainer.data.vocabulary.merging._BUCKETS_PER_WORKER": 2,
    "trainer.data.vocabulary.merging._MAX_UNSPLIT_BUCKETS": 1,
    "trainer.data.vocabulary.merging.MIN_INDEXED_KEYS": 100,
    "trainer.arrays.BLOCK_VALUES": 500,
    "trainer.data.prepare.id_counts.BLOCK_VALUES": 500,
    "trainer.tasks.retrieval.entities.BLOCK_VALUES": 500,
    "trainer.engine.start.warm_start._BLOCK_BYTES": 5000,
    "sharding.checkpoint.writer.MAX_FILE_BYTES": 5000,
}


@contextmanager
def use_small_limits():
    with ExitStack() as exit_stack:
        for name, value in _LIMITS.items():
            exit_stack.enter_context(patch(f"shardvec.{name}", value))
        yield
