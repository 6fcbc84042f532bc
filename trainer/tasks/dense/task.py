"""The training step of a model with dense layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ....sharding.comm import batch_norm
from ....sharding.errors import UserError
from ....sharding.tables.self_test import verify_graph_replay
from ....sharding.tables.sharded import StepRoute
from ...data.prepared import PreparedDataset, SourceState
from ...data.readers.base import normalize_column_name
from ...features.schema import Schema
from ..task import LossSum, Step, Task, TrainedSteps, ValidationResult
from .cuda_graph import GraphedLoss
from .loader import RoutedStep, StepLoader
from .sharded import LossModule, ShardedModel
from .state import export_dense_state, import_dense_state
from .step_graph import Signature, StepGraph
from .workload import has_fixed_length_lists

_COMPILE_MIN_EXAMPLES = 500_000_000  # a shorter run would not recover the compilation time
# From the fraction of the run that is done, the factor for both learning rates.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
_DENSE_OPTIMIZERS = {"adam": torch.optim.AdamW, "sgd": torch.optim.SGD}


class _StepInput(NamedTuple):
    batch: Any  # the model's record
    routes: Sequence[StepRoute] | None
    is_full_batch: bool
    rate_factor: float  # not read by the step, but a graph holds the rates that it was captured at


class DenseTask(Task):
    def __init__(self, model: ShardedModel, data: PreparedDataset, batch_size: int) -> None:
        self.tables = model.tables
        self.selection_metric = model.selection_metric
        self.batch_size = batch_size
        self._model = model
        self._data = data
        self._world = model.world
        self._seed = model.config.seed
        self._settings = settings = model.config.train
        self._epoch_size = data.summary.examples["train"]
        self._loader = StepLoader(model, data, batch_size)
        if settings.restart_tables and (data.summary.increment > 1 or self._has_cached_tables):
            raise UserError(
                "train.restart_tables needs a run from scratch, whose tables fit the device."
            )

        self.step_graph: StepGraph[_StepInput] | None = None
        self._build_loss()
        options: dict[str, Any] = (
            {"capturable": True} if self.step_graph and self._world.has_gpu else {}
        )
        self._optimizer = _DENSE_OPTIMIZERS[settings.dense_optimizer](
            # As a group, since torch refuses an empty list and some models have only tables.
            [{"params": list(self._loss.parameters())}],
            weight_decay=settings.dense_weight_decay,
            fused=True,
            **options,
        )

    def initialize_from_data(self) -> None:
        self._model.initialize_from_data()

    def train(self, steps: Iterator[Step]) -> TrainedSteps:
        for group in self._loader.load_steps(steps, is_padded=self.step_graph is not None):
            if self.step_graph is None:
                for routed in group:
                    yield routed.step, self._train_step(routed, None)
                continue
            routed_steps = list(group)
            step_inputs = [self._create_step_input(routed) for routed in routed_steps]
            signatures = self.step_graph.compute_signatures(step_inputs)
            for routed, signature in zip(routed_steps, signatures, strict=True):
                yield routed.step, self._train_step(routed, signature)

    def should_validate_after(self, step: Step) -> bool:
        per_epoch = self._settings.validations_per_epoch
        count_before = step.examples.start * per_epoch // self._epoch_size
        count_after = step.examples.stop * per_epoch // self._epoch_size
        return count_after > count_before and "valid" in self._data.summary.examples

    def validate(self) -> ValidationResult:
        example_count = self._data.summary.examples["valid"]
        return self._model.validate(self._data.map_split_arrays("valid"), example_count)

    def get_dense_state(self) -> dict[str, torch.Tensor]:
        return export_dense_state(self._model.dense, self._optimizer)

    def load_source_dense_state(self, state: dict[str, torch.Tensor], source: SourceState) -> bool:
        source_shapes = _get_model_shapes(state)
        state = self._model.remap_dense_state(state, source)
        shapes = _get_model_shapes(state)
        if shapes != _get_model_shapes(self.get_dense_state()):
            return False
        if _get_input_columns(source.summary.features) != _get_input_columns(self._model.schema):
            return False
        # Without its moments, Adam's first steps would move every weight by the full rate.
        has_moments = source_shapes == shapes and self._settings.dense_optimizer == "adam"
        import_dense_state(state, self._model.dense, self._optimizer if has_moments else None)
        return True

    def load_dense_state(self, state: dict[str, torch.Tensor]) -> None:
        import_dense_state(state, self._model.dense, self._optimizer)

    @property
    def _has_cached_tables(self) -> bool:
        return any(group.placement.cache_fraction for group in self.tables.groups)

    def _train_step(self, routed: RoutedStep, signature: Signature | None) -> LossSum:
        step = routed.step
        step_input = self._create_step_input(routed)
        if self._settings.restart_tables and step.epoch > 0 and step.examples.start == 0:
            self.tables.reinitialize(self._seed + step.epoch)
        self.tables.set_learning_rate(self._settings.lr * step_input.rate_factor, step.number)
        for group in self._optimizer.param_groups:
            group["lr"] = self._settings.dense_lr * step_input.rate_factor
        self._seed_dropout(step)
        if not self._model.dense.training:
            self._model.dense.train()

        if self.step_graph and signature:
            loss = self.step_graph.run(step_input, signature)
        else:
            loss = self._run_step(step_input)
        return LossSum(loss * routed.loaded.scale, routed.loaded.weight)

    def _run_step(self, step_input: _StepInput) -> torch.Tensor:
        """Run the forward pass, the backward pass and the updates. Return the detached loss."""
        self._optimizer.zero_grad()
        compute_loss = self._full_batch_loss if step_input.is_full_batch else self._loss
        loss = compute_loss(*self._model.prepare_arguments(step_input.routes, step_input.batch))
        with torch.autograd.set_multithreading_enabled(False):  # waking its thread takes too long
            loss.backward()
        if self.step_graph:  # DDP's hooks cannot be captured together with the exchange
            self._world.sum_gradients(self._loss)
        self._optimizer.step()
        return loss.detach()

    def _create_step_input(self, routed: RoutedStep) -> _StepInput:
        step = routed.step
        warmup_factor = min((step.number + 1) / (self._settings.warmup_steps + 1), 1)
        rate_factor = warmup_factor * _SCHEDULES[self._settings.schedule](step.progress)
        is_full_batch = len(step.examples) == self.batch_size
        return _StepInput(routed.loaded.batch, routed.routes, is_full_batch, rate_factor)

    def _seed_dropout(self, step: Step) -> None:
        """Seed by the step's number, so that a resumed run draws the same masks."""
        seed = hash((self._seed, step.number, self._world.rank))
        if self._world.has_gpu:
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _build_loss(self) -> None:
        """Build the loss module, with a CUDA graph of the whole step, of its layers, or none."""
        objective = LossModule(self._model)
        example_arguments = self._create_example_arguments(objective)
        is_compiled = self._settings.compile
        if is_compiled is None:
            is_compiled = self._settings.epochs * self._epoch_size >= _COMPILE_MIN_EXAMPLES

        has_step_graph = bool(example_arguments) and self._can_graph_whole_step()
        if has_step_graph and self._world.size > 1 and not verify_graph_replay(self._world):
            has_step_graph = False
            example_arguments = None  # a graph of the layers cannot be trusted either

        self._loss: nn.Module
        self._full_batch_loss: Callable[..., torch.Tensor]
        if has_step_graph:
            batch_norm.synchronize_batch_norm(objective)
            self.step_graph = StepGraph(self._run_step, self.tables)
            self._loss = self._full_batch_loss = objective
            if is_compiled:
                self._full_batch_loss = torch.compile(objective, dynamic=False)
        else:
            layers: nn.Module = objective
            if example_arguments:
                layers = GraphedLoss(objective, example_arguments, is_compiled)
            self._loss = self._full_batch_loss = self._world.wrap_data_parallel(layers)

    def _create_example_arguments(self, objective: LossModule) -> Sequence[torch.Tensor] | None:
        """Return zeros like a full step's arguments of the loss, if a graph can replay it."""
        world = self._world
        local_size = len(world.get_local_range(range(self.batch_size)))
        # Batch statistics over several ranks, or over one example, need a collective.
        has_collective = batch_norm.has_batch_norm(objective) and (world.size > 1 or local_size < 2)
        if not world.uses_gpu_code or self.batch_size < world.size or has_collective:
            return None
        return self._model.create_example_arguments(local_size)

    def _can_graph_whole_step(self) -> bool:
        settings = self._settings
        is_requested = settings.cuda_graph == "step" or (
            settings.cuda_graph == "auto" and self._world.uses_exchange
        )
        # FBGEMM reads the rate on the host, and Adam's bias correction changes it at every step.
        has_constant_rate = settings.schedule == "constant" and settings.optimizer != "adam"
        return (
            is_requested
            and has_constant_rate
            and has_fixed_length_lists(self._data)
            and not self._has_cached_tables
        )


def _get_model_shapes(state: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items() if name.startswith("model/")}


def _get_input_columns(schema: Schema) -> tuple[list[str], list[str]]:
    """Return the normalized names of the embedded columns, and of the numeric columns."""
    fields = [normalize_column_name(name) for name in schema.fields]
    return fields, [normalize_column_name(name) for name in schema.dense_columns]
