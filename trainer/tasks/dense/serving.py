"""What a model puts into its serving export, and its dense layers as an ONNX graph."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.communicator import Communicator
from ....sharding.errors import UserError
from ...config.base import Config
from ...config.tabular import TabularData
from ...export.delta import DeltaBase
from ...export.output import Output
from ...features.schema import Schema
from ...modules.input_spec import InputSpec
from ...modules.inputs import Inputs
from ...serving.description import ONNX_FILE, Description
from ...serving.runtime import import_onnx_runtime
from ...serving.writer import write_export_directory


class ServingSpec(NamedTuple):
    """The model-specific part of a serving export."""

    layers: torch.nn.Module  # maps `Inputs` to the scores or vectors that `Scorer` uses
    inputs: InputSpec
    metadata: dict[str, Any]  # additional fields of the `Description`
    # Called on every rank with the export's directory.
    write_extra_files: Callable[[Path, Communicator], None] | None = None


def write_serving_export(
    spec: ServingSpec,
    config: Config,
    checkpoint: Checkpoint,
    output: Output,
    base: DeltaBase | None,
) -> None:
    """Write the description, the ONNX graph, and the tables or their changes since `base`."""
    communicator = output.communicator
    description = Description(
        features=_build_serving_schema(spec.inputs.schema, cast(TabularData, config.data)),
        dim=spec.inputs.dim,
        history=spec.inputs.history,
        **spec.metadata,
    )

    def write_files(directory: Path) -> None:
        communicator.run_on_rank_zero(lambda: _write_onnx(spec, directory / ONNX_FILE))
        if spec.write_extra_files:
            spec.write_extra_files(directory, communicator)

    write_export_directory(checkpoint, description, write_files, output, base)


def _build_serving_schema(schema: Schema, settings: TabularData) -> Schema:
    """Leave out the labels, and the columns and tables that a request does not use."""
    serving_schema = schema.without_labels().without_columns(
        settings.get_unused_prediction_columns()
    )
    serving_schema.decimal = settings.decimal or serving_schema.decimal
    used_tables = set(serving_schema.field_tables.values())
    serving_schema.tables = {
        name: table for name, table in schema.tables.items() if name in used_tables
    }
    return serving_schema


class _PositionalInputs(torch.nn.Module):
    """Takes the fields of `Inputs` as separate tensors, as ONNX requires."""

    def __init__(self, layers: torch.nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.layers(Inputs(*inputs))


def _write_onnx(spec: ServingSpec, path: Path) -> None:
    if not find_spec("onnxscript"):
        raise UserError(
            "A serving export needs the `serving` extra: pip install onnxscript onnxruntime"
        )
    import_onnx_runtime()  # must precede the exporter's own import of it
    for name in ["torch.onnx", "onnxscript", "onnx_ir"]:
        logging.getLogger(name).setLevel(logging.ERROR)

    example = spec.inputs.create_zero_inputs(2)
    example.history_mask.fill_(True)
    batch = torch.export.Dim("batch")
    program = torch.onnx.export(
        _PositionalInputs(spec.layers).eval(),
        tuple(example),
        input_names=Inputs._fields,
        output_names=["score"],
        dynamic_shapes=(tuple({0: batch} for _ in example),),
        dynamo=True,
        verbose=False,
    )
    assert program
    # The exporter records each operation's Python stack, with the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)
