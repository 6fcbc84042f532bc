"""Running a serving export's dense layers in ONNX Runtime."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...sharding.errors import UserError


def import_onnx_runtime() -> Any:
    """Import ONNX Runtime without the telemetry that it starts by default."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise UserError(
            "ONNX Runtime is not installed. It is part of the `serving` extra: "
            "pip install onnxscript onnxruntime"
        ) from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class DenseNetwork:
    """An ONNX graph with one output."""

    def __init__(self, path: Path, thread_count: int | None) -> None:
        onnxruntime = import_onnx_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count or len(os.sched_getaffinity(0))
        self._session = onnxruntime.InferenceSession(path, options)
        self._input_shapes = {node.name: node.shape for node in self._session.get_inputs()}
        self._output_names = [self._session.get_outputs()[0].name]

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Run the graph. Unused inputs are ignored, and `fields` may be flat: [rows, width]."""
        feed = {name: inputs[name] for name in self._input_shapes}
        if fields_shape := self._input_shapes.get("fields"):
            feed["fields"] = feed["fields"].reshape(-1, *fields_shape[1:])
        return self._session.run(self._output_names, feed)[0]
