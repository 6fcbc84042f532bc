"""The user tower and the item tower of a model, and encoding rows with them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from ...arrays import Arrays
from ...config.retrieval import TwoTowerOptions
from ...modules.input_spec import InputReader, InputSpec
from ...modules.inputs import Inputs
from ...modules.lookup import look_up_inputs
from ...modules.tower import normalize_vectors
from ..dense.sharded import ModelContext, ShardedModel
from .catalog import QUERY_BATCH_SIZE
from .entities import ITEMS, Entities

# Int64 indices of rows or entities, and their [n, dim] float32 unit vectors on the device.
type EncodedBlock = tuple[np.ndarray, torch.Tensor]


class Towers:
    """What training and inference need for each side. The dicts have the keys `USERS` and `ITEMS`.

    Attributes:
        options: The `model` settings.
        input_specs: The features of each tower.
        networks: The dense layers of each tower.
        entities: The users and the items that occurred in training.
    """

    def __init__(
        self,
        context: ModelContext,
        options: TwoTowerOptions,
        input_specs: dict[str, InputSpec],
        networks: nn.ModuleList,
    ) -> None:
        self.options = options
        self.input_specs = input_specs
        self.networks = dict(zip(input_specs, networks, strict=True))
        self.entities = {
            side: Entities(side, context.data, context.directory) for side in input_specs
        }

        # True for the values of the item's id embedding, among those of all the item's fields.
        self._item_id_mask = None
        item_spec = input_specs[ITEMS]
        item_column = context.data.features.keys[ITEMS]
        if options.item_dropout and _has_id_and_other_features(item_spec, item_column):
            is_id_field = [field == item_column for field in item_spec.shape.fields]
            mask = np.repeat(is_id_field, item_spec.widths)
            self._item_id_mask = torch.from_numpy(mask).to(context.world.device)

    @property
    def can_drop_item_ids(self) -> bool:
        """Whether the item tower is trained to encode an item without its id."""
        return self._item_id_mask is not None

    def drop_item_ids(self, inputs: Inputs, has_id: torch.Tensor) -> Inputs:
        """Zero the id embedding where `has_id` is false, so that only other features count."""
        if self._item_id_mask is None:
            return inputs
        is_retained = has_id[:, None] | ~self._item_id_mask
        fields = (inputs.fields.flatten(1) * is_retained).view_as(inputs.fields)
        return inputs._replace(fields=fields)


def _has_id_and_other_features(spec: InputSpec, id_column: str) -> bool:
    id_features = spec.schema.active_ids
    has_id = any(feature.column == id_column and not feature.is_list for feature in id_features)
    has_others = (
        len(id_features) > 1 or spec.shape.numeric > 0 or len(spec.schema.active_numbers) > 0
    )
    return has_id and has_others


class TowerEncoder:
    """Encodes rows as unit vectors, without gradients. Every rank must make the same calls."""

    def __init__(self, model: ShardedModel, towers: Towers) -> None:
        self.model = model
        self.towers = towers

    def encode_entities(self, side: str) -> Iterator[EncodedBlock]:
        """Encode this rank's partition of the users or items that occurred in training."""
        entities = self.towers.entities[side]
        return self.encode_partition(side, entities.arrays, len(entities))

    def encode_partition(
        self, side: str, arrays: Arrays, row_count: int, rows: np.ndarray | None = None
    ) -> Iterator[EncodedBlock]:
        """Encode this rank's partition of `range(row_count)`, in blocks.

        Args:
            side: The tower to use.
            arrays: The prepared rows.
            row_count: The number of rows to encode, over all ranks.
            rows: If given, index i stands for the row `rows[i]` rather than for row i.
        """
        reader = self.create_reader(side, arrays)
        local_indices = self.model.world.get_local_range(range(row_count))
        for indices in self.model.iterate_inference_blocks(local_indices, QUERY_BATCH_SIZE):
            block_rows = indices if rows is None else rows[indices]
            yield indices, self.encode_rows(side, arrays, reader, block_rows)

    def create_reader(self, side: str, arrays: Arrays) -> InputReader:
        return self.towers.input_specs[side].create_reader(self.model.tables, arrays)

    def encode_rows(
        self, side: str, arrays: Arrays, reader: InputReader, rows: np.ndarray
    ) -> torch.Tensor:
        """Return the [rows, dim] vectors of one block. `reader` must read from `arrays`."""
        with torch.no_grad(), self.model.autocast():
            (inputs,) = look_up_inputs(self.model.tables, list(reader(rows, [len(rows)])))
            if side == ITEMS and self.towers.can_drop_item_ids:
                inputs = self.towers.drop_item_ids(inputs, self._has_known_id(arrays, rows))
            return normalize_vectors(self.towers.networks[side](inputs).float())

    def _has_known_id(self, arrays: Arrays, rows: np.ndarray) -> torch.Tensor:
        """Whether the item of each row has an id embedding, as a tensor on the device."""
        schema = self.model.schema
        (feature,) = (feature for feature in schema.ids if feature.name == schema.keys[ITEMS])
        is_known = arrays[feature.array][rows] < schema.tables[feature.table].size
        return self.model.tables.side_stream.upload([is_known])[0]
