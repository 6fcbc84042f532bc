"""A program that torchrun starts on every rank: `embedding_program.py COMMAND DIRECTORY`.

`module` compares `ShardedEmbedding` with PyTorch's `nn.EmbeddingBag`, and `gpu-module` does so on
GPUs. `torchrec` loads a Shardvec export into an unmodified TorchRec model, and saves it.
"""

import os
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shardvec import ShardedEmbedding
from shardvec.sharding.compat import version_check

ROW_COUNT = 50
DIM = 6
BAG_COUNT = 12  # Divisible by every rank count that the tests use.
MAX_BAG_SIZE = 3
LEARNING_RATE = 0.1
STEP_COUNT = 8
CHECKPOINT_STEP = 4
IDS_PER_RANK = 7
REFERENCE_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.SparseAdam,
    "adagrad": partial(torch.optim.Adagrad, eps=1e-8),
}


class Batch(NamedTuple):
    """The arguments of `nn.EmbeddingBag.forward`."""

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None


def generate_batch(mode) -> Batch:
    """Draw a global batch. Without a pooling `mode`, every bag has one id."""
    bag_sizes = torch.randint(MAX_BAG_SIZE + 1, (BAG_COUNT,))
    ids = torch.randint(ROW_COUNT, (int(bag_sizes.sum()),))
    if mode is None:
        return Batch(torch.randint(ROW_COUNT, (BAG_COUNT,)), torch.arange(BAG_COUNT), None)

    offsets = bag_sizes.cumsum(0) - bag_sizes
    weights = torch.rand(len(ids)) if mode == "sum" else None
    return Batch(ids, offsets, weights)


def get_local_batch(batch: Batch, group) -> Batch:
    """Return this rank's equal partition of the bags."""
    bags_per_rank = BAG_COUNT // dist.get_world_size(group)
    first_bag = bags_per_rank * dist.get_rank(group)
    stop_bag = first_bag + bags_per_rank

    bag_bounds = [*batch.offsets, len(batch.ids)]
    id_slice = slice(bag_bounds[first_bag], bag_bounds[stop_bag])
    offsets = batch.offsets[first_bag:stop_bag] - batch.offsets[first_bag]
    weights = None if batch.weights is None else batch.weights[id_slice]
    return Batch(batch.ids[id_slice], offsets, weights)


def compare_with_embedding_bag(optimizer_name, mode, group, checkpoint_directory, device):
    """Train a sharded table and an unsharded reference, and assert that their rows are equal.

    The first run saves the table at `CHECKPOINT_STEP`. Later runs, on other numbers of ranks, do
    not train the table before that step, and load the checkpoint instead.
    """
    table = ShardedEmbedding(
        ROW_COUNT,
        DIM,
        mode=mode,
        optimizer=optimizer_name,
        lr=LEARNING_RATE,
        group=group,
        device=device,
    )
    is_resuming = checkpoint_directory.exists()

    torch.manual_seed(0)
    reference = nn.EmbeddingBag(ROW_COUNT, DIM, mode=mode or "sum", sparse=True)
    target = torch.randn(DIM)
    table.assign(reference.weight)
    reference_optimizer = REFERENCE_OPTIMIZERS[optimizer_name](
        reference.parameters(), LEARNING_RATE
    )
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
        for optimizer in (table.optimizer, reference_optimizer)
    ]

    for step in range(STEP_COUNT):
        batch = generate_batch(mode)
        (reference(*batch) - target).square().mean().backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()

        if step == CHECKPOINT_STEP:
            if is_resuming:
                table.load(checkpoint_directory)
            else:
                table.save(checkpoint_directory)

        if step >= CHECKPOINT_STEP or not is_resuming:
            local_batch = Batch._make(
                None if tensor is None else tensor.to(device)
                for tensor in get_local_batch(batch, group)
            )
            output = table(local_batch.ids) if mode is None else table(*local_batch)
            (output.cpu() - target).square().mean().backward()
        table.optimizer.step()
        for scheduler in schedulers:
            scheduler.step()

    actual = table.rows(torch.arange(ROW_COUNT, device=device)).cpu()
    torch.testing.assert_close(actual, reference.weight, atol=1e-5, rtol=1e-4)


def check_sharded_embedding(directory, device):
    for optimizer_name, mode in [("sgd", "mean"), ("adagrad", "sum"), ("adam", None)]:
        compare_with_embedding_bag(optimizer_name, mode, None, directory / optimizer_name, device)

    if dist.get_world_size() == 3:
        subgroup_ranks = [1, 2]
        subgroup = dist.new_group(subgroup_ranks)
        if dist.get_rank() in subgroup_ranks:
            compare_with_embedding_bag("adagrad", "sum", subgroup, directory / "subgroup", device)


def build_torchrec_model(weights):
    """Shard an EmbeddingBagCollection over two ranks: `user` row-wise and `item` column-wise."""
    import torchrec
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingEnv

    configs = [
        torchrec.EmbeddingBagConfig(
            name=name,
            num_embeddings=weight.shape[0],
            embedding_dim=weight.shape[1],
            feature_names=[name],
        )
        for name, weight in weights.items()
    ]
    collection = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))

    sharder = EmbeddingBagCollectionSharder()
    shardings = {
        "user": sharding_plan.row_wise(compute_kernel="fused"),
        "item": sharding_plan.column_wise([1, 0], compute_kernel="fused"),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        collection, shardings, sharder=sharder, local_size=2, world_size=2, device_type="cpu"
    )
    environment = ShardingEnv.from_process_group(dist.group.WORLD)
    return sharder.shard(collection, plan, environment, torch.device("cpu"))


def round_trip_through_torchrec(directory):
    """Load `shardvec_export`, add 1 to the `user` table, and save it as `torchrec_checkpoint`."""
    version_check.load_torchrec()
    import torch.distributed.checkpoint as dcp
    import torchrec

    expected_weights = {
        name: torch.from_numpy(np.load(directory / f"{name}.npy")) for name in ("user", "item")
    }
    model = build_torchrec_model(expected_weights)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=directory / "shardvec_export")

    ids = torch.arange(IDS_PER_RANK) + IDS_PER_RANK * dist.get_rank()
    all_ids = ids.repeat(len(expected_weights))
    features = torchrec.KeyedJaggedTensor(
        list(expected_weights), all_ids, lengths=torch.ones_like(all_ids)
    )
    embeddings = model(features).wait()
    for name, weight in expected_weights.items():
        torch.testing.assert_close(embeddings[name], weight[ids], atol=0, rtol=0)

    state["embedding_bags.user.weight"].local_tensor().detach().add_(1)
    # Prefix the names, as they would be if the collection were part of a larger model.
    nested_state = {"model": {f"sparse.{name}": tensor for name, tensor in state.items()}}
    dcp.save(nested_state, checkpoint_id=directory / "torchrec_checkpoint")


def main():
    command, directory = sys.argv[1:]
    if command == "gpu-module":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        check_sharded_embedding(Path(directory), "cuda")
    else:
        dist.init_process_group("gloo")
        commands = {
            "module": partial(check_sharded_embedding, device="cpu"),
            "torchrec": round_trip_through_torchrec,
        }
        commands[command](Path(directory))
    dist.barrier()


if __name__ == "__main__":
    main()
