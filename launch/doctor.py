"""`shardvec doctor`: checks that this installation, and under torchrun this cluster, can train."""

import platform
import socket
import time
from importlib import metadata

import torch

from ..sharding.comm.world import World
from ..sharding.compat import version_check
from ..sharding.errors import UserError
from ..sharding.planner import StorageSpec, TableSpec
from ..sharding.tables.sharded import ShardedTables

# The table on which the sharded update is checked.
_TABLE_NAME = "check"
_ROW_COUNT = 1 << 15
_DIM = 64
_LEARNING_RATE = 0.5


def check_installation(world: World) -> None:
    """Run every check, and print its result on rank 0. All ranks must make this call.

    Raises:
        UserError: If the ranks' package versions differ, or an operation gives a wrong result.
    """
    _check_versions(world)
    _check_sharded_update(world)
    _check_collectives(world)


def _check_versions(world: World) -> None:
    """Print the package versions and each rank's device, and compare the versions across ranks."""
    versions = {"python": platform.python_version()} | version_check.get_installed_versions()
    versions |= {name: metadata.version(name) for name in ["shardvec", "numba"]}
    _print_on_rank_zero(world, ", ".join(f"{name} {version}" for name, version in versions.items()))

    environments = world.all_gather_objects((_describe_device(world), versions))
    for rank, (device_description, rank_versions) in enumerate(environments):
        _print_on_rank_zero(world, f"rank {rank}: {device_description}")
        if rank_versions != versions:
            raise UserError(
                f"Rank {rank} has other versions than rank {world.rank}: {rank_versions}."
            )


def _check_sharded_update(world: World) -> None:
    """Check that one SGD step changes each row by the sum of all ranks' gradients."""
    table_spec = TableSpec(_TABLE_NAME, _ROW_COUNT, 1.0)
    tables = ShardedTables(world, [table_spec], StorageSpec(_DIM, "sgd"), seed=0)
    tables.set_learning_rate(_LEARNING_RATE)

    # Every rank looks up every row, and gives it a gradient of `rank + 1`.
    addresses = tables.compute_addresses(_TABLE_NAME, torch.arange(_ROW_COUNT, device=world.device))
    rows = tables.lookup(addresses)
    rows.backward(torch.full_like(rows, world.rank + 1))

    start_time = time.monotonic()
    updates = rows.detach() - tables.lookup(addresses).detach()
    gradient_sum = sum(range(1, world.size + 1))
    expected_updates = torch.full_like(updates, _LEARNING_RATE * gradient_sum)
    _require_correct_result(torch.allclose(updates, expected_updates), "A sharded update")

    megabytes_per_second = updates.nbytes / (time.monotonic() - start_time) / 1e6
    _print_on_rank_zero(world, f"sharded update: ok ({megabytes_per_second:,.0f} MB/s read)")


def _check_collectives(world: World) -> None:
    """Check the all-reduce of dense gradients and of scalars. Each rank contributes 1 to both."""
    layer = torch.nn.Linear(1, 1, bias=False, device=world.device)
    parallel_layer = world.wrap_data_parallel(layer)
    parallel_layer(torch.ones(1, 1, device=world.device)).sum().backward()
    gradient = layer.weight.grad
    is_gradient_summed = gradient is not None and gradient.item() == world.size
    _require_correct_result(is_gradient_summed, "The all-reduce of dense gradients")

    is_scalar_summed = world.all_reduce_scalars([1]) == [world.size]
    _require_correct_result(is_scalar_summed, "The all-reduce of scalars")
    _print_on_rank_zero(world, f"collectives on {world.size} rank(s): ok")


def _describe_device(world: World) -> str:
    hostname = socket.gethostname()
    if world.device.type == "cpu":
        return f"{hostname}, CPU ({torch.backends.cpu.get_cpu_capability()})"
    properties = torch.cuda.get_device_properties(world.device)
    memory_gib = properties.total_memory / 2**30
    return f"{hostname}, {world.device} ({properties.name}, {memory_gib:.0f} GiB)"


def _require_correct_result(is_correct: bool, operation: str) -> None:
    if not is_correct:
        raise UserError(f"{operation} gave a wrong result. Do not train with this installation.")


def _print_on_rank_zero(world: World, line: str) -> None:
    if world.is_rank_zero:
        print(line, flush=True)
