"""The features that a network receives, and how to read them from prepared rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ...sharding.errors import UserError
from ...sharding.tables.sharded import ShardedTables
from ..arrays import Arrays
from ..config.dense import DenseConfig
from ..data.batches import BatchReader, History
from ..features.schema import Schema
from .device_batch import DeviceFeatureBatch, upload_and_split
from .inputs import Inputs, ProjectedNetwork, Shape
from .lookup import InputBatch

# Takes the row indices of consecutive steps and the size of each step. Returns a batch per step.
type InputReader = Callable[[np.ndarray, Sequence[int]], Iterator[InputBatch]]
type _GroupReader = Callable[[np.ndarray, Sequence[int]], Iterator[DeviceFeatureBatch]]


@dataclass(frozen=True)
class InputSpec:
    """The features that one network receives.

    Attributes:
        schema: The features. Those that the network does not read are excluded.
        dim: The width of the field vectors that the network expects.
        history: The list feature whose items it also receives individually, if any.
    """

    schema: Schema
    dim: int
    history: History | None = None

    @property
    def shape(self) -> Shape:
        schema = self.schema
        return Shape(schema.fields, self.dim, schema.dense_width, max(len(schema.heads), 1))

    @property
    def widths(self) -> list[int]:
        """The embedding width of each field."""
        return self.schema.get_field_widths(self.dim)

    @property
    def has_mixed_widths(self) -> bool:
        """Whether some field's width differs from `dim`, so that the fields are concatenated."""
        return any(width != self.dim for width in self.widths)

    @property
    def history_table(self) -> str | None:
        """The table whose rows the network receives individually, and not only pooled."""
        return self.schema.field_tables[self.history.column] if self.history else None

    def add_projections(self, network: nn.Module) -> nn.Module:
        """Return `network`, behind projections to `dim` if the fields have mixed widths."""
        if self.history:
            history_width = self.widths[self.shape.position(self.history.column)]
            if history_width != self.dim:
                raise UserError(
                    f"The table of {self.history.column!r} must be as wide as model.dim "
                    f"({self.dim}), but its width is {history_width}."
                )
        if self.has_mixed_widths:
            return ProjectedNetwork(self.widths, self.dim, network)
        return network

    def create_reader(
        self, tables: ShardedTables, arrays: Arrays, training_config: DenseConfig | None = None
    ) -> InputReader:
        """Create a function that reads rows of `arrays` and uploads them as batches.

        Args:
            tables: The tables that the batches address.
            arrays: The prepared rows.
            training_config: If given, batches include what the L2 penalty and frozen tables need.
        """
        group_readers = []
        read_fields = []
        for group in tables.groups:
            schema = self._select_group_features(tables, group)
            group_readers.append(self._create_group_reader(group, schema, arrays, training_config))
            read_fields += schema.fields
        field_order = tuple(read_fields.index(field) for field in self.schema.fields)
        has_mixed_widths = self.has_mixed_widths

        def read_steps(rows: np.ndarray, step_sizes: Sequence[int]) -> Iterator[InputBatch]:
            steps_by_group = [read_group(rows, step_sizes) for read_group in group_readers]
            steps = zip(*steps_by_group, strict=True)
            return (InputBatch(groups, field_order, has_mixed_widths) for groups in steps)

        return read_steps

    def create_zero_inputs(self, batch_size: int, dtype: torch.dtype = torch.float32) -> Inputs:
        """Return zeros with the shapes that `look_up_inputs` produces."""
        shape = self.shape
        history_length = self.history.length if self.history else 0
        if self.has_mixed_widths:
            fields_shape = (1, sum(self.widths))
        else:
            fields_shape = (len(shape.fields), self.dim)
        return Inputs(
            fields=torch.zeros(batch_size, *fields_shape, dtype=dtype),
            numeric=torch.zeros(batch_size, shape.numeric, dtype=dtype),
            history=torch.zeros(batch_size, history_length, self.dim, dtype=dtype),
            history_mask=torch.zeros(batch_size, history_length, dtype=torch.bool),
        )

    def create_example_inputs(self, tables: ShardedTables, batch_size: int) -> Inputs:
        """Return zero inputs with the device, dtype and `requires_grad` of a training step."""
        with tables.world.device:
            inputs = self.create_zero_inputs(batch_size, tables.output_dtype)
        inputs.fields.requires_grad_()
        inputs.history.requires_grad_(self.history is not None)
        return inputs

    def _select_group_features(self, tables: ShardedTables, group: ShardedTables) -> Schema:
        """Return the schema of the features in `group`.

        Vector features have no table, and belong to the first group, `tables` itself.
        """
        schema = self.schema.model_copy()
        if tables.other_groups:
            schema.ids = [
                feature for feature in schema.ids if tables.get_group(feature.table) is group
            ]
            schema.numbers = [
                number for number in schema.numbers if tables.get_group(number.column) is group
            ]
            if group is not tables:
                schema.vectors = []
        return schema

    def _create_group_reader(
        self,
        group: ShardedTables,
        schema: Schema,
        arrays: Arrays,
        training_config: DenseConfig | None,
    ) -> _GroupReader:
        has_history = self.history is not None and self.history.column in schema.fields
        reader = BatchReader(
            schema,
            arrays,
            {name: group.plan.get_addressing(name) for name in schema.field_tables.values()},
            self.history if has_history else None,
            with_inverse_counts=bool(training_config and training_config.train.l2),
            frozen_tables=training_config.frozen_tables if training_config else (),
            allocate=group.side_stream.allocate_host_array,
        )

        def read_group(rows: np.ndarray, step_sizes: Sequence[int]) -> Iterator[DeviceFeatureBatch]:
            return upload_and_split(group.side_stream, reader.read_batch(rows), step_sizes)

        return read_group
