"""Checking the exchange on a job's real ranks and devices before it trains.

Every rank looks up and updates rows of small tables, and compares the results with a local
computation. All values are small integers, so the order of summation does not matter.
"""

import logging
from functools import cache

import numpy as np
import torch

from ..comm.cuda_graphs import capture_on_all_ranks
from ..comm.world import World
from ..errors import UserError
from ..planner import StorageSpec, TableSpec
from .bags import Bags
from .groups import create_tables

log = logging.getLogger(__name__)

_SHARDED = "sharded"
_REPLICATED = "replicated"
_OWNER_POOLED = "owner-pooled"
_DIM = 16
_ROWS_PER_RANK = 64
_REPLICATED_ROWS = 8
_BAG_COUNT = 16  # per rank and table
_BAG_LENGTH = 3
_MAX_WEIGHT = 8
_BF16_PRECISION = 2**-8  # on hundreds of ranks, a replicated row's gradient is rounded


def verify_exchange(world: World) -> None:
    """Test eager lookups and updates, once per process. A collective.

    Call it before the job's tables take up the device's memory.

    Raises:
        UserError: On all ranks, if any has a wrong result.
    """
    _run_eager_test(world)


@cache
def verify_graph_replay(world: World) -> bool:
    """Return whether the exchange also works as a CUDA graph on all ranks. A collective."""
    test = _run_eager_test(world)
    test.reset_weights()
    failure: str | None = "a rank could not capture it"
    if replay := capture_on_all_ranks(world, test.run_step):
        replay()
        failure = test.find_failure()
    if failure:
        log.warning("Steps run eagerly, since the self-test's CUDA graph failed: %s.", failure)
    return not failure


@cache
def _run_eager_test(world: World) -> "_ExchangeTest":
    test = _ExchangeTest(world)
    test.run_step()
    if failure := test.find_failure():
        raise UserError(
            f"The self-test of the exchange between ranks failed: {failure}. Nothing was trained. "
            "Check the hosts' interconnect, driver and NCCL settings."
        )
    return test


class _ExchangeTest:
    """One step of SGD at rate 1, on a table for each kind of exchange."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._sizes = {
            _SHARDED: _ROWS_PER_RANK * world.size,
            _REPLICATED: _REPLICATED_ROWS,
            _OWNER_POOLED: _ROWS_PER_RANK * world.size,
        }
        specs = [TableSpec(name, size, 0) for name, size in self._sizes.items()]
        storage = StorageSpec(
            _DIM, "sgd", output_precision="bf16", max_replicated_rows=_REPLICATED_ROWS
        )
        self._tables = create_tables(world, specs, storage, 0, owner_pooled=[_OWNER_POOLED])
        self._tables.set_learning_rate(1.0)

        # Every rank draws all ranks' ids, as [ranks, bags, ids per bag], and their gradients.
        random = np.random.default_rng(0)
        shape = (world.size, _BAG_COUNT, _BAG_LENGTH)
        self._ids = {name: random.integers(size, size=shape) for name, size in self._sizes.items()}
        self._gradients = random.choice([-1, 1], size=shape[:2])

        self._names = [list(group.plan.layouts) for group in self._tables.groups]
        self._bags = [[self._create_bags(name) for name in names] for names in self._names]
        self._routes = [
            group.prepare_routing([parts])(True)[0]
            for group, parts in zip(self._tables.groups, self._bags, strict=True)
        ]
        self._local_gradients = self._upload(self._gradients[world.rank])[:, None]
        self._sums: dict[str, torch.Tensor] = {}
        self.reset_weights()

    def reset_weights(self) -> None:
        for shard in self._tables.shards.values():
            shard.tensors["weight"].copy_(
                torch.from_numpy(self._compute_weights(shard.compute_ids()))
            )

    def run_step(self) -> None:
        for index, group in enumerate(self._tables.groups):
            sums = group.lookup_bags(self._bags[index], self._routes[index])
            sums = sums.unflatten(0, (-1, _BAG_COUNT))
            with torch.autograd.set_multithreading_enabled(False):
                (sums * self._local_gradients).sum().backward()
            self._sums.update(zip(self._names[index], sums.detach(), strict=True))

    def find_failure(self) -> str | None:
        """Describe the first wrong result on any rank. A collective."""
        failures = [self._check_table(name) for name in self._sizes]
        all_failures = self._world.all_gather_objects(next(filter(None, failures), None))
        return next(filter(None, all_failures), None)

    def _check_table(self, name: str) -> str | None:
        rank = self._world.rank
        expected_sums = self._compute_weights(self._ids[name][rank]).sum(1)
        if not np.array_equal(self._sums[name].float().cpu().numpy(), expected_sums):
            return f"rank {rank} received wrong rows of a {name} table"

        shard = self._tables.shards[name]
        id_gradients = self._gradients.repeat(_BAG_LENGTH)
        row_gradients = np.bincount(self._ids[name].ravel(), id_gradients, shard.layout.row_count)
        updates = self._compute_weights(shard.compute_ids()) - shard.tensors["weight"].cpu().numpy()
        if not np.allclose(updates, row_gradients[shard.compute_ids(), None], rtol=_BF16_PRECISION):
            return f"rank {rank} applied wrong updates to a {name} table"
        return None

    def _compute_weights(self, ids: np.ndarray) -> np.ndarray:
        """Return the initial rows, whose columns hold the ids' successive digits."""
        powers = _MAX_WEIGHT ** (np.arange(_DIM) % 7)
        return (ids[..., None] // powers % _MAX_WEIGHT).astype(np.float32)

    def _create_bags(self, name: str) -> Bags:
        ids = self._ids[name][self._world.rank].ravel()
        addresses = self._tables.get_group(name).compute_addresses(name, ids)
        return Bags(self._upload(addresses), self._upload(np.arange(_BAG_COUNT + 1) * _BAG_LENGTH))

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return self._tables.side_stream.upload([array])[0]
