"""The peer of `benchmarks.dlrm`: TorchRec's DLRM, with its batches preloaded in memory.

It runs under torchrun, and rank 0 prints the samples per second.
"""

import argparse
import os
import time
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import torch
import torch.distributed as dist

from benchmarks.dlrm import BATCH_SIZE, DIM
from benchmarks.zipf_data import CATEGORICAL_COLUMNS, NUMERIC_COLUMNS, create_zipf_log
from shardvec.sharding.compat import nvml_placeholder, version_check

# At run time, TorchRec is imported only after `main` has loaded the libraries that it links to.
if TYPE_CHECKING:
    from torchrec import KeyedJaggedTensor


class Batch(NamedTuple):
    numeric: torch.Tensor
    sparse: "KeyedJaggedTensor"
    labels: torch.Tensor


def build_sharded_model(table_size: int, rank_count: int) -> torch.nn.Module:
    """Return a DLRM whose tables are sharded by row and updated by fused row-wise Adagrad."""
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
    from torchrec.distributed.types import ShardingPlan
    from torchrec.models.dlrm import DLRM
    from torchrec.optim import RowWiseAdagrad

    configs = [
        EmbeddingBagConfig(table_size, DIM, name, feature_names=[name])
        for name in CATEGORICAL_COLUMNS
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.05})

    placements = {name: row_wise(compute_kernel="fused") for name in CATEGORICAL_COLUMNS}
    plan = construct_module_sharding_plan(
        tables, placements, local_size=rank_count, world_size=rank_count, device_type="cpu"
    )
    return DistributedModelParallel(
        DLRM(tables, len(NUMERIC_COLUMNS), [512, 256, DIM], [512, 256, 1]),
        device=torch.device("cpu"),
        plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
    )


def load_batches(log: pa.Table, rank: int, rank_count: int) -> list[Batch]:
    """Return this rank's partition of each batch of `log`."""
    from torchrec import KeyedJaggedTensor

    local_batch_size = BATCH_SIZE // rank_count
    batches = []
    for start in range(rank * local_batch_size, len(log), BATCH_SIZE):
        rows = log.slice(start, local_batch_size)
        columns = {name: torch.tensor(rows[name].to_numpy()) for name in rows.column_names}
        ids = torch.cat([columns[name] for name in CATEGORICAL_COLUMNS])
        lengths = torch.ones(len(ids), dtype=torch.int32)
        sparse = KeyedJaggedTensor(CATEGORICAL_COLUMNS, ids, lengths=lengths)
        numeric = torch.stack([columns[name] for name in NUMERIC_COLUMNS], dim=1).log1p()
        batches.append(Batch(numeric, sparse, columns["label"].float()))
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table_rows", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("precision")
    parser.add_argument(
        "--helped", action="store_true", help="let FBGEMM detect AVX2, as Shardvec does"
    )
    options = parser.parse_args()
    if options.helped:
        version_check.load_torchrec()
    else:
        nvml_placeholder.load_nvml()
    import torchrec  # noqa: F401  (before the thread count is set)

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    rank_count = dist.get_world_size()
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // rank_count, 1))

    model = build_sharded_model(options.table_rows, rank_count)
    dense_parameters = [
        parameter for name, parameter in model.named_parameters() if "embedding_bags" not in name
    ]
    optimizer = torch.optim.AdamW(dense_parameters, lr=0.003, weight_decay=0, fused=True)
    log = create_zipf_log(options.steps * BATCH_SIZE, options.table_rows)
    batches = load_batches(log, rank, rank_count)

    started = time.monotonic()
    for numeric, sparse, labels in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16"):
            logits = model(numeric, sparse).flatten()
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print(len(log) / (time.monotonic() - started))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
