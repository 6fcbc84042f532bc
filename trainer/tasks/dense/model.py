"""The base definition of models that put dense layers on top of sharded tables."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....sharding.checkpoint.loader import load_dense, load_tables
from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.world import World
from ....sharding.errors import UserError
from ....sharding.planner import MAX_DIM, TableShardingPlan, TableSpec
from ....sharding.tables.sharded import choose_placement
from ....sharding.traffic import choose_owner_pooled_tables
from ...config.dense import DenseConfig
from ...data.prepare.tabular import prepare_tabular
from ...data.prepared import DataSummary, PreparationContext, PreparedDataset
from ...data.readers.files import find_files, get_file_identity
from ...features.schema import Schema
from ...modules.input_spec import InputSpec
from ...runs.run_directory import RunDirectory
from ...runs.state import RunState
from ..capabilities import Tunable
from ..model import JoinRanks, ModelDefinition
from ..performance import Workload
from .capabilities import ScoresRows
from .serving import ServingSpec
from .sharded import ModelContext, ShardedModel
from .state import import_dense_state
from .table_usage import measure_list_usage
from .task import DenseTask
from .workload import choose_storage, compute_ids_per_example, estimate_dense_workload

_MIN_BATCH_SIZE = 32
_MIN_STEPS_PER_EPOCH = 32  # matters for an increment that is small beside the earlier data
_MIN_STEPS_OF_ENLARGED_BATCHES = 1024  # per epoch
_CPU_RANKS_PER_BATCH = 8  # how many one batch of the base size keeps busy
_MIN_AUTO_DIM = 4  # the smallest width that `dim: auto` gives a table
# Multiplications per step. Below it, casting to bf16 costs a CPU more than it saves.
_MIN_PRODUCTS_FOR_CPU_BF16 = 1 << 30


class DenseDefinition(ModelDefinition, ScoresRows, Tunable):
    """A subclass builds the dense layers, the sharded model with its loss, and the serving spec."""

    BATCHES_PER_GPU = 1  # how many batches of the base size keep one GPU busy
    config: DenseConfig

    @abstractmethod
    def build_dense_layers(self, data: DataSummary, directory: Path) -> nn.Module:
        """Build the network for one device. `directory` holds the files that `data` names."""

    @abstractmethod
    def build_sharded_model(self, context: ModelContext) -> ShardedModel:
        """Combine the context's layers with the tables and the loss."""

    @abstractmethod
    def build_serving_spec(
        self, checkpoint: Checkpoint, layers: nn.Module, join: JoinRanks
    ) -> ServingSpec:
        """Describe the serving export of the trained `layers`."""

    def list_input_specs(self, data: DataSummary) -> list[InputSpec]:
        """The features that its networks read. Their lists may be summed by the rows' owners."""
        return []

    def get_table_specs(self, schema: Schema) -> list[TableSpec]:
        init_range = self.config.model.init_range
        dim = self.config.model.dim
        has_mixed_dims = any(table.dim not in (None, dim) for table in schema.tables.values())
        return [
            TableSpec(
                name,
                table.row_count,
                init_range,
                dim=table.dim or dim,
                is_grouped_by_dim=has_mixed_dims,
            )
            for name, table in schema.tables.items()
        ]

    def get_base_batch_size(self, example_count: int) -> int:
        """Small data needs enough steps to learn from, and large data needs throughput."""
        return min(example_count // 128, 4096)

    def count_products_per_example(self, layers: nn.Module) -> int:
        return sum(parameter.numel() for parameter in layers.parameters())

    def supports_cpu_bf16(self) -> bool:
        """Whether `train.precision=auto` may train large layers in bf16 on this CPU."""
        return bool(torch.cpu._is_avx512_bf16_supported())

    def get_search_space(self) -> dict[str, Any]:
        if not self.config.data.has_validation:
            raise UserError("Tuning needs validation data. Set data.valid or data.split.valid.")
        train = self.config.train
        dim = self.config.model.dim
        return {
            "train.lr": (train.lr / 4, train.lr * 4),
            "train.dense_lr": (train.dense_lr / 4, train.dense_lr * 3),
            "model.dim": [dim, min(2 * dim, MAX_DIM)],
        }

    def find_input_files(self) -> dict[str, list[Path]]:
        """Validation files are not trained on, even if `data.train` matches them too."""
        if not self.config.data.valid:
            return super().find_input_files()
        valid_files = find_files(self.config.data.valid, "data.valid")
        valid_identities = {get_file_identity(file) for file in valid_files}
        matches = super().find_input_files()["train"]
        train_files = [file for file in matches if get_file_identity(file) not in valid_identities]
        if not train_files:
            raise UserError(
                "data.valid holds all the files of data.train, so its scores would mean nothing. "
                "Name other files, or hold out rows with data.split.valid=0.1."
            )
        return {"train": train_files, "valid": valid_files}

    def prepare_data(self, context: PreparationContext) -> DataSummary:
        return prepare_tabular(self.config.data, context)

    def check_tables_fit(self, world: World) -> None:
        """Only hashed and identity tables have a size before the data is read."""
        features = self.config.data.features
        features_by_table = {feature.table or name: feature for name, feature in features.items()}
        specs = []
        for table, feature in features_by_table.items():
            if feature.size:
                dim = _MIN_AUTO_DIM if feature.dim == "auto" else feature.dim
                dim = dim or self.config.model.dim
                specs.append(TableSpec(table, feature.size, 0, dim=dim, is_grouped_by_dim=True))
        if specs:
            storage = choose_storage(self.config, specs, 0, 0, is_bf16=False)
            choose_placement(
                world, TableShardingPlan(specs, storage, world.size, world.uses_exchange)
            )

    def get_batch_size(self, data: PreparedDataset, rank_count: int, has_gpu: bool) -> int:
        """By default, it keeps the ranks busy but leaves enough steps for the learning rates."""
        if self.config.train.batch_size:
            return self.config.train.batch_size
        example_count = data.summary.examples["train"]
        base_size = self.get_base_batch_size(example_count + data.summary.source_example_count)
        base_size = max(min(base_size, example_count // _MIN_STEPS_PER_EPOCH), _MIN_BATCH_SIZE)

        if has_gpu:
            saturating_size = base_size * rank_count * self.BATCHES_PER_GPU
        else:
            saturating_size = base_size * (rank_count // _CPU_RANKS_PER_BATCH)
        max_size = example_count // _MIN_STEPS_OF_ENLARGED_BATCHES
        return max(base_size, min(saturating_size, max_size))

    def get_task_defaults(self, data: PreparedDataset, world: World) -> dict[str, Any]:
        if self.config.train.batch_size:
            return {}
        return {"train.batch_size": self.get_batch_size(data, world.size, world.has_gpu)}

    def estimate_workload(self, data: PreparedDataset, rank_count: int) -> Workload:
        specs = self.get_table_specs(data.summary.features)
        layers = self.build_dense_layers(data.summary, data.directory)
        batch_size = self.get_batch_size(data, rank_count, has_gpu=True)
        workload = estimate_dense_workload(self.config, data, specs, layers, batch_size, rank_count)
        input_specs = self.list_input_specs(data.summary)
        usages = measure_list_usage(data, input_specs, batch_size // rank_count)
        return replace(workload, list_usages=usages)

    def create_task(self, world: World, data: PreparedDataset) -> DenseTask:
        batch_size = self.get_batch_size(data, world.size, world.has_gpu)
        context = self._build_context(
            world,
            data.summary,
            data.directory,
            batch_size // world.size,
            compute_ids_per_example(data),
        )
        if world.size > 1:
            input_specs = self.list_input_specs(data.summary)
            usages = measure_list_usage(data, input_specs, batch_size // world.size)
            storages = TableShardingPlan(
                context.specs, context.storage, world.size, world.uses_exchange
            ).storages
            owner_pooled = choose_owner_pooled_tables(usages, storages, world.size)
            context = context._replace(owner_pooled=owner_pooled)
        return DenseTask(self.build_sharded_model(context), data, batch_size)

    @contextmanager
    def load_best_model(self, join: JoinRanks) -> Iterator[ShardedModel]:
        world = join(self.config.train)
        torch.set_num_threads(self.config.train.get_threads_per_rank(world.local_size))
        with RunDirectory(self.config.run_dir).open_verified_checkpoint(world) as checkpoint:
            context = self._build_context(
                world, RunState.from_checkpoint(checkpoint).data, checkpoint.path
            )
            model = self.build_sharded_model(
                context._replace(identity=checkpoint.manifest.identity)
            )
            load_tables(checkpoint, model.tables)
            import_dense_state(load_dense(checkpoint), model.dense)
            yield model

    def load_serving_spec(self, checkpoint: Checkpoint, join: JoinRanks) -> ServingSpec:
        layers = self.build_dense_layers(RunState.from_checkpoint(checkpoint).data, checkpoint.path)
        import_dense_state(load_dense(checkpoint), layers)
        return self.build_serving_spec(checkpoint, layers, join)

    def _build_context(
        self,
        world: World,
        data: DataSummary,
        directory: Path,
        local_batch_size: int | None = None,
        mean_id_count: float = 0,
    ) -> ModelContext:
        """`local_batch_size` is None for inference. `mean_id_count` is per example."""
        config = self.config
        specs = self.get_table_specs(data.features)
        torch.manual_seed(config.seed)
        layers = self.build_dense_layers(data, directory)

        products = (local_batch_size or 0) * world.size * self.count_products_per_example(layers)
        is_bf16_faster = world.uses_gpu_code or (
            products >= _MIN_PRODUCTS_FOR_CPU_BF16 and self.supports_cpu_bf16()
        )
        is_bf16 = config.train.uses_bf16(is_bf16_faster and local_batch_size is not None)
        serves_bf16 = is_bf16 and world.uses_gpu_code
        storage = choose_storage(config, specs, local_batch_size, mean_id_count, serves_bf16)
        return ModelContext(config, world, data, directory, layers, specs, storage, is_bf16)
