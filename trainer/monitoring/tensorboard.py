"""A copy of metrics.jsonl as TensorBoard events, if TensorBoard is installed."""

import time
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_FILE_SUFFIX = ".shardvec"  # distinguishes these event files from those of other tools
_FLUSH_SECONDS = 10


class TensorBoardWriter:
    """Writes metrics records as scalar events. Without TensorBoard, it does nothing.

    The event files in `directory` are rebuilt from `previous_records`, so that the steps which a
    resumed run repeats do not appear twice.
    """

    def __init__(self, directory: Path, previous_records: Iterable[dict[str, Any]]) -> None:
        self._writer = None
        if find_spec("tensorboard"):
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            for path in directory.glob(f"events.out.tfevents.*{_FILE_SUFFIX}"):
                path.unlink()
            self._writer = EventFileWriter(
                str(directory), flush_secs=_FLUSH_SECONDS, filename_suffix=_FILE_SUFFIX
            )
        for record in previous_records:
            self.add_record(record)

    def add_record(self, record: dict[str, Any]) -> None:
        """Write each float in `record` as a scalar at `record["step"]`."""
        if not self._writer:
            return
        from tensorboard.compat.proto.event_pb2 import Event

        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in record.items()
            if isinstance(value, float)
        ]
        event = Event(wall_time=time.time(), step=record["step"], summary={"value": scalars})
        self._writer.add_event(event)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
