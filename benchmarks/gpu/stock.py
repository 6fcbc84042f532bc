"""The peer for click models: TorchRec's DLRM, with its planner, fused optimizer and pipeline.

Its batches are ready in pinned memory before the clock starts.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.optim import RowWiseAdagrad

from shardvec.sharding.comm.world import World
from shardvec.sharding.layout import Addressing
from shardvec.trainer.arrays import expand_ranges
from shardvec.trainer.config.dense import ClickConfig
from shardvec.trainer.data.batches import BatchReader
from shardvec.trainer.data.prepared import PreparedDataset
from shardvec.trainer.metrics.clicks import compute_click_metrics


class StockTrainer:
    """Trains the layers that `config` describes, with its optimizers and global batch size."""

    def __init__(self, config: ClickConfig, data: PreparedDataset, world: World) -> None:
        self._config = config
        self._data = data
        self._schema = data.summary.features
        self._world = world
        self._local_batch_size = config.train.batch_size // world.size
        self._model = self._shard_model(self._build_model())
        dense_parameters = [
            parameter
            for parameter in self._model.parameters()
            if not hasattr(parameter, "_in_backward_optimizers")
        ]
        optimizer = torch.optim.AdamW(
            dense_parameters, config.train.dense_lr, weight_decay=0, fused=True
        )
        self._pipeline = TrainPipelineSparseDist(
            self._model, optimizer, world.device, custom_model_fwd=self._run_forward
        )

    def train(self) -> Iterator[None]:
        batches = itertools.cycle(list(self._read_batches("train")))
        while True:
            self._pipeline.progress(batches)
            yield

    def compute_auc(self) -> float:
        """End the training, and score the validation rows."""
        self._pipeline.detach()
        logits = []
        labels = []
        with torch.no_grad():
            for batch in self._read_batches("valid"):
                _, (_, batch_logits, _) = self._run_forward(batch.to(self._world.device))
                logits.append(batch_logits.float().cpu())
                labels.append(batch.labels)
        columns = torch.cat(logits).numpy(), torch.cat(labels).numpy()
        return compute_click_metrics(*columns, None, None, self._world)["auc"]

    def _build_model(self) -> nn.Module:
        options = self._config.model
        configs = [
            EmbeddingBagConfig(
                table.row_count,
                options.dim,
                name,
                feature_names=[name],
                weight_init_min=-options.init_range,
                weight_init_max=options.init_range,
            )
            for name, table in self._schema.tables.items()
        ]
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        settings = {"lr": self._config.train.lr}
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), settings)

        numeric_count = len(self._schema.dense_columns)
        top = [*options.hidden, 1]
        device = self._world.device
        if options.kind == "dlrm":
            return DLRMTrain(
                DLRM(tables, numeric_count, [*options.bottom, options.dim], top, device)
            )
        crosses = options.cross_layers, options.cross_rank
        return DLRMTrain(DLRM_DCN(tables, numeric_count, options.bottom, top, *crosses, device))

    def _shard_model(self, model: nn.Module) -> nn.Module:
        world = self._world
        output_dtype = SparseType.BF16 if world.has_gpu else SparseType.FP32
        sharders = [EmbeddingBagCollectionSharder(fused_params={"output_dtype": output_dtype})]
        planner = EmbeddingShardingPlanner(
            Topology(world.size, world.device.type, hbm_cap=world.get_free_gpu_bytes()),
            batch_size=self._local_batch_size,
            storage_reservation=FixedPercentageStorageReservation(0.1),
        )
        plan = planner.collective_plan(model, sharders, torch.distributed.group.WORLD)
        return DistributedModelParallel(model, device=world.device, plan=plan, sharders=sharders)

    def _run_forward(self, batch: Batch) -> tuple:
        with torch.autocast("cuda", torch.bfloat16, enabled=self._world.has_gpu):
            return self._model(batch)

    def _read_batches(self, split: str) -> Iterator[Batch]:
        """Yield this rank's batches. TorchRec orders ids by feature, and then by example."""
        arrays = self._data.map_split_arrays(split)
        fields = self._schema.fields
        reader = BatchReader(self._schema, arrays, dict.fromkeys(fields, Addressing()))
        all_rows = np.arange(len(arrays["label"]))
        rows_by_step = all_rows.reshape(-1, self._world.size, self._local_batch_size)
        for rows in rows_by_step[:, self._world.rank]:
            features = reader.read_batch(np.ascontiguousarray(rows))
            offsets = features.offsets
            if offsets is None:
                offsets = np.arange(len(features.addresses) + 1)
            starts = offsets[:-1].reshape(len(rows), -1).T.ravel()
            stops = offsets[1:].reshape(len(rows), -1).T.ravel()
            ids = torch.from_numpy(features.addresses[expand_ranges(starts, stops)])
            sparse = KeyedJaggedTensor(fields, ids, lengths=torch.tensor(stops - starts).int())
            labels = torch.from_numpy(arrays["label"][rows]).float()
            batch = Batch(torch.from_numpy(features.numeric.copy()), sparse.sync(), labels)
            yield batch.pin_memory() if self._world.has_gpu else batch
