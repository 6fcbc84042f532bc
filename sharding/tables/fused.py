"""The adapter to TorchRec: one row-wise sharded table with a fused optimizer.

Only TorchRec's compute stage is used, mostly on bags of one row. Its exchange for pooled lookups
moves every row to every rank, and FBGEMM's CPU update for unpooled lookups is several times slower.
"""

import logging
import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv

from ..comm.world import World
from ..planner import StorageSpec
from .pooling import pool_rows

# TorchRec's first lookup makes torch log a deprecation notice.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

EPSILON = 1e-8
_BETA1 = 0.9
_BETA2 = 0.999
_TABLE_NAME = "rows"
_DUMMY_FEATURE = "dummy"
_GENERIC_LOOP_MAX_WIDTH = 64  # on one thread
_JIT_KERNEL_MAX_BYTES = 1 << 32
# From this step on, Adam's bias correction is 1.
_STEP_WITHOUT_BIAS_CORRECTION = 1_000_000
# FBGEMM's type for each optimizer, and the checkpoint's names for the states that it lists.
_OPTIMIZERS = {
    "sgd": (EmbOptimType.EXACT_SGD, []),
    "adagrad": (EmbOptimType.EXACT_ADAGRAD, ["state"]),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, ["state"]),
    "adam": (EmbOptimType.ADAM, ["momentum", "state"]),
}


class FusedTable:
    """This rank's shard of the physical table.

    Attributes:
        tensors: Views of the shard's "weight", and of its optimizer's states.
    """

    def __init__(
        self, world: World, rows_per_rank: int, storage: StorageSpec, cache_fraction: float | None
    ) -> None:
        """With a `cache_fraction`, the rows stay in host memory and the GPU caches that many."""
        self._width = storage.padded_dim
        self._output_dtype = SparseType(storage.output_precision).as_dtype()
        self._is_adam = storage.optimizer == "adam"
        self._emulates_adam = self._is_adam and not world.has_gpu  # FBGEMM has no Adam for CPUs
        self._features = [_TABLE_NAME]
        if not world.has_gpu and _needs_generic_loop(rows_per_rank, storage):
            self._features.append(_DUMMY_FEATURE)

        optimizer, state_names = _OPTIMIZERS["sgd" if self._emulates_adam else storage.optimizer]
        config = EmbeddingBagConfig(
            name=_TABLE_NAME,
            num_embeddings=rows_per_rank * world.size,
            embedding_dim=storage.padded_dim,
            feature_names=self._features,
            data_type=DataType(storage.weight_precision.upper()),
            init_fn=lambda weight: weight,
        )
        fused_params = {
            "optimizer": optimizer,
            "eps": EPSILON,
            "beta1": _BETA1,
            "beta2": _BETA2,
            # FBGEMM's CPU kernels write only fp32.
            "output_dtype": SparseType(storage.output_precision if world.has_gpu else "fp32"),
            # The default mode replaces an invalid id with row 0, and trains that row.
            "bounds_check_mode": BoundsCheckMode.FATAL,
        }
        if cache_fraction:
            # Pinned rather than managed memory, whose page faults can stall a whole GPU.
            fused_params |= {"cache_load_factor": cache_fraction, "uvm_host_mapped": True}
        kernel = "fused_uvm_caching" if cache_fraction else "fused"
        self._module = _shard_row_wise(world, config, fused_params, kernel)

        key = f"embedding_bags.{_TABLE_NAME}.weight"
        self.tensors = {"weight": self._module.state_dict()[key].local_tensor().detach()}
        states = self._module.fused_optimizer.state_dict()["state"][key].values()
        for name, state in zip(state_names, states, strict=False):
            self.tensors[name] = state.local_tensor()
        if self._emulates_adam:
            for name in _OPTIMIZERS["adam"][1]:
                self.tensors[name] = torch.zeros(self.tensors["weight"].shape)
        elif self._is_adam:
            # FBGEMM counts every lookup as a step, and does not store the count. So its bias
            # correction is disabled, and `set_learning_rate` applies the right one.
            self._module.fused_optimizer.set_optimizer_step(_STEP_WITHOUT_BIAS_CORRECTION)

    def lookup(
        self,
        local_rows: torch.Tensor,
        offsets: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return rows of this rank's shard, or their weighted sums between `offsets`.

        The backward pass updates each distinct row once, with the sum of its gradients.
        """
        if self._emulates_adam and torch.is_grad_enabled():
            distinct_rows, slots = local_rows.unique(return_inverse=True)
            rows = self._compute_bags(distinct_rows, None, None).float()
            rows.register_hook(partial(self._compute_adam_direction, distinct_rows))
            return pool_rows(rows, slots, offsets, weights).to(self._output_dtype)
        return self._compute_bags(local_rows, offsets, weights)

    def set_learning_rate(self, rate: float, step: int) -> None:
        """`step` is the number of updates so far, for Adam's bias correction."""
        if self._is_adam:
            rate *= math.sqrt(1 - _BETA2 ** (step + 1)) / (1 - _BETA1 ** (step + 1))
        optimizer = self._module.fused_optimizer
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()  # updates nothing, but passes the rate to the kernel

    def flush_cache(self) -> None:
        """Write the rows in the GPU's cache back to `tensors`."""
        self._module.state_dict()

    def _compute_bags(
        self, local_rows: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        id_count = len(local_rows)
        if offsets is None:
            offsets = torch.arange(id_count + 1, device=local_rows.device)
        bag_count = len(offsets) - 1
        ids_per_feature = [id_count]
        has_dummy_feature = _DUMMY_FEATURE in self._features
        if has_dummy_feature:  # all of whose bags are empty
            offsets = functional.pad(offsets, [0, bag_count], value=id_count)
            ids_per_feature.append(0)
        bags = KeyedJaggedTensor(
            self._features,
            local_rows,
            weights=weights,
            offsets=offsets,
            stride=bag_count,
            length_per_key=ids_per_feature,
        )
        sums = self._module.compute(self._module.create_context(), KJTList([bags]))[0]
        if has_dummy_feature:
            sums = sums[:, : self._width].contiguous()
        return sums.to(self._output_dtype)

    def _compute_adam_direction(
        self, local_rows: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Update Adam's moments, and return the direction that fused SGD is to apply."""
        first_moment = self.tensors["momentum"][local_rows].lerp(gradient, 1 - _BETA1)
        second_moment = self.tensors["state"][local_rows].lerp(gradient.square(), 1 - _BETA2)
        self.tensors["momentum"][local_rows] = first_moment
        self.tensors["state"][local_rows] = second_moment
        return first_moment / (second_moment.sqrt() + EPSILON)


def _needs_generic_loop(rows_per_rank: int, storage: StorageSpec) -> bool:
    """Whether to avoid FBGEMM's JIT-generated row-wise Adagrad on a CPU.

    That kernel mixes SSE and AVX instructions, which stalls it for 300 ns a row. It also computes
    row offsets in 32 bits, and updates the wrong rows beyond 4 GiB. FBGEMM uses its generic,
    single-threaded loop for a table that has a second feature, even an empty one.
    """
    if storage.optimizer != "rowwise_adagrad":
        return False
    is_faster = storage.padded_dim * torch.get_num_threads() <= _GENERIC_LOOP_MAX_WIDTH
    return is_faster or rows_per_rank * storage.weight_row_bytes >= _JIT_KERNEL_MAX_BYTES


def _shard_row_wise(
    world: World, config: EmbeddingBagConfig, fused_params: dict[str, Any], kernel: str
) -> Any:
    """Return TorchRec's sharded module, with uninitialized weights."""
    unsharded = EmbeddingBagCollection([config], device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(fused_params=fused_params)
    plan = construct_module_sharding_plan(
        unsharded,
        # On CPUs, TorchRec would default to the dense kernel, which never updates a row.
        {config.name: row_wise(compute_kernel=kernel)},
        sharder=sharder,
        local_size=world.local_size,
        world_size=world.size,
        device_type=world.device.type,
    )
    # TorchRec assumes that all hosts have as many GPUs as this one.
    placements = world.all_gather_objects(f"rank:{dist.get_rank()}/{world.device}")
    for shard, placement in zip(plan[config.name].sharding_spec.shards, placements, strict=True):
        shard.placement = dist._remote_device(placement)
    # Given the group as an argument, the constructor would create a second, unused group.
    environment = ShardingEnv(world.size, world.rank)
    environment.process_group = world.group or dist.group.WORLD
    with _SkipRandomInitialization():
        return sharder.shard(unsharded, plan, environment, world.device)


class _SkipRandomInitialization(TorchFunctionMode):
    """TorchRec fills a new shard on one thread, at 1 GB/s, with values that are overwritten."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.uniform_:
            return args[0]
        return func(*args, **kwargs or {})
