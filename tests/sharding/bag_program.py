"""Run on every rank: both kinds of exchange must sum and update bags as plain PyTorch does."""

import itertools
import sys

import numpy as np
import torch

from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.comm.world import World
from shardvec.sharding.planner import StorageSpec, TableSpec
from shardvec.sharding.tables.bags import Bags
from shardvec.sharding.tables.groups import create_tables
from tests.reference import apply_sparse_update

ROW_COUNT = 40
LEARNING_RATE = 0.1
L2 = 0.5
# With one bag, some ranks have nothing to request, or nothing to serve.
BAG_COUNTS = [12, 1, 30]


def draw_step(random, bag_count, dim, is_weighted, is_regularized):
    """Return all ranks' bags, which hold ids in place of addresses, and their sums' gradient."""
    offsets = torch.tensor(np.append(0, random.integers(7, size=bag_count).cumsum()))
    ids = torch.tensor(random.integers(ROW_COUNT, size=int(offsets[-1])))
    bags = Bags(ids, offsets)
    if is_weighted:
        bags = bags._replace(weights=torch.tensor(random.random(len(ids), "f4")))
    if is_regularized:
        bags = bags._replace(inverse_counts=1 / (ids + 1), is_trained=ids % 5 > 0)
    return bags, torch.tensor(random.normal(size=(bag_count, dim))).float()


def select_local_bags(tables, bags):
    local_range = tables.world.get_local_range(range(len(bags.offsets) - 1))
    offsets = bags.offsets[local_range.start : local_range.stop + 1]
    columns = [None if column is None else column[offsets[0] : offsets[-1]] for column in bags]
    local_bags = Bags(
        tables.compute_addresses("table", columns[0]), offsets - offsets[0], *columns[2:]
    )
    device = tables.world.device
    return Bags._make(None if column is None else column.to(device) for column in local_bags)


def compute_reference(weight, bags, sum_gradient):
    """Return the bags' sums, and the gradient of the whole table."""
    weight = weight.clone().requires_grad_()
    sums = torch.nn.functional.embedding_bag(
        bags.addresses,
        weight,
        bags.offsets,
        mode="sum",
        per_sample_weights=bags.weights,
        include_last_offset=True,
    )
    loss = (sums * sum_gradient).sum()
    if bags.is_regularized:
        loss += L2 / 2 * weight[bags.addresses].square().sum(1) @ bags.inverse_counts
    loss.backward()
    if bags.is_regularized:
        weight.grad[bags.addresses[~bags.is_trained]] = 0
    return sums.detach(), weight.grad


def read_table(tables):
    addresses = tables.compute_addresses(
        "table", torch.arange(ROW_COUNT, device=tables.world.device)
    )
    with torch.no_grad():
        return tables.lookup(addresses).cpu()


def check_training(world, owner_pooled, routing, optimizer, dim, is_weighted, is_regularized):
    specs = [TableSpec("table", ROW_COUNT, 0.1)]
    tables = create_tables(world, specs, StorageSpec(dim, optimizer), 0, owner_pooled)
    tables.set_learning_rate(LEARNING_RATE)
    random = np.random.default_rng(0)
    steps = [draw_step(random, count, dim, is_weighted, is_regularized) for count in BAG_COUNTS]
    local_steps = [[select_local_bags(tables, bags)] for bags, _ in steps]
    world.wait_for_device()
    routes = [None] * len(steps)
    if routing != "in step":
        routes = tables.prepare_routing(local_steps)(routing == "padded")

    weight = read_table(tables)
    state = 0
    for (bags, sum_gradient), local_bags, route in zip(steps, local_steps, routes, strict=True):
        expected_sums, gradient = compute_reference(weight, bags, sum_gradient)
        state = apply_sparse_update(optimizer, weight, state, gradient, LEARNING_RATE)
        sums = tables.lookup_bags(local_bags, route, L2)
        torch.testing.assert_close(sums.detach().cpu(), world.get_local_slice(expected_sums))
        sums.backward(world.get_local_slice(sum_gradient).to(world.device))
        torch.testing.assert_close(read_table(tables), weight)


def check_all_variants(world):
    """Return the number of variants checked."""
    variants = list(
        itertools.product(
            [[], ["table"]],
            ["in step", "ahead", "padded"],
            [("rowwise_adagrad", 6), ("sgd", 8)],
            [False, True],
            [False, True],
        )
    )
    for owner_pooled, routing, storage, is_weighted, is_regularized in variants:
        check_training(world, owner_pooled, routing, *storage, is_weighted, is_regularized)
    return len(variants)


if __name__ == "__main__":
    world = World.from_rendezvous(Rendezvous.from_environment(), sys.argv[1], 60)
    variant_count = check_all_variants(world)
    world.barrier()
    if world.is_rank_zero:
        print(variant_count)
