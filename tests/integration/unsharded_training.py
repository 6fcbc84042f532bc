"""Reference training loops: one epoch in ordinary PyTorch, on unsharded tables.

Each starts from the same initial values as a run, takes the same global batches, and returns its
final state with the keys of `read_stored_state`.
"""

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from shardvec import Inputs
from shardvec.trainer.data.shuffling import RowShuffleOrder
from shardvec.trainer.engine.loop import schedule_steps
from shardvec.trainer.runs.state import TrainingProgress
from shardvec.trainer.tasks.dense.state import export_dense_state
from tests import reference
from tests.integration.synthetic_logs import LABELS

_NOISE_POWER = 0.75  # a sequence model draws negatives in proportion to count ** _NOISE_POWER
_REGRESSION_LOSS_SCALE = 1 / 8  # of the squared error of a standardized label


class _UnshardedModel:
    """A model's tables and dense layers on the CPU, with their optimizers."""

    def __init__(self, model, data, tables, dense_optimizer_class):
        self._settings = model.config.train
        self.tables = {
            name: table.detach().cpu().requires_grad_() for name, table in tables.items()
        }
        self._table_states = dict.fromkeys(tables, 0)

        torch.manual_seed(model.config.seed)
        self.dense = model.build_dense_layers(data.summary, data.directory)
        self._optimizer = dense_optimizer_class(self.dense.parameters(), self._settings.dense_lr)

    def update(self, loss):
        """Take one optimizer step on the dense layers and on every table."""
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

        settings = self._settings
        for name, table in self.tables.items():
            self._table_states[name] = reference.apply_sparse_update(
                settings.optimizer, table.data, self._table_states[name], table.grad, settings.lr
            )
            table.grad = None

    def export_state(self):
        state = export_dense_state(self.dense, self._optimizer)
        for name, table in self.tables.items():
            state[f"{name}/weight"] = table
            if self._settings.optimizer == "rowwise_adagrad":
                state[f"{name}/state"] = self._table_states[name].flatten()
            elif self._settings.optimizer != "sgd":
                state[f"{name}/state"] = self._table_states[name]
        return {name: tensor.detach().numpy() for name, tensor in state.items()}


def train_unsharded_click_model(model, world):
    """Train a click model with one binary label, one numeric column and an L2 penalty."""
    data = model.load_or_prepare_data()
    arrays = data.map_split_arrays("train")
    sharded_tables = model.create_task(world, data).tables
    tables = {}
    for name, table in data.summary.features.tables.items():
        table_ids = torch.arange(table.row_count, device=world.device)
        tables[name] = sharded_tables.lookup(sharded_tables.compute_addresses(name, table_ids))
    unsharded = _UnshardedModel(model, data, tables, torch.optim.Adam)

    ids = _read_ids_by_table(arrays, tables)
    labels = torch.tensor(arrays["label"]).float()
    prices = _standardize(torch.tensor(arrays["number0"]).log1p())

    for rows in _split_shuffled_rows(model, len(labels)):
        fields = torch.stack([unsharded.tables[name][ids[name][rows]] for name in ids], dim=1)
        id_counts = torch.stack([ids[name].bincount()[ids[name][rows]] for name in ids], dim=1)
        logits = unsharded.dense(Inputs(fields, prices[rows, None], None, None)).flatten()
        loss = binary_cross_entropy_with_logits(logits, labels[rows])
        penalty = (fields.square().sum(2) / id_counts).sum(1).mean()
        unsharded.update(loss + model.config.train.l2 / 2 * penalty)
    return unsharded.export_state()


def train_unsharded_multi_label_model(model, world, label_weights):
    """Train a click model whose tables have different widths on the multi-label log.

    `label_weights` has the loss weights of the first three `LABELS`, which are probabilities.
    """
    data = model.load_or_prepare_data()
    tables = _copy_initial_tables(model.create_task(world, data))
    unsharded = _UnshardedModel(model, data, tables, torch.optim.Adam)

    ids = _read_ids_by_table(data.map_split_arrays("train"), tables)
    labels = torch.tensor(pd.read_csv(model.config.data.train[0])[LABELS].to_numpy("f4"))
    regression_targets = _standardize(labels[:, -1])

    for rows in _split_shuffled_rows(model, len(labels)):
        fields = torch.cat([unsharded.tables[name][ids[name][rows]] for name in ids], dim=1)
        outputs = unsharded.dense(Inputs(fields[:, None], fields[:, :0], None, None))

        loss = 0
        for column, weight in enumerate(label_weights):
            is_present = ~labels[rows, column].isnan()
            logits = outputs[is_present, column] + labels[:, column].nanmean().logit()
            targets = labels[rows, column][is_present]
            loss += weight * binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        squared_error = (outputs[:, -1] - regression_targets[rows]).square().sum()
        unsharded.update((loss + _REGRESSION_LOSS_SCALE * squared_error) / len(rows))
    return unsharded.export_state()


def train_unsharded_sequence_model(model, world):
    """Train a sequence model with dense SGD, one chunk at a time and so without padding."""
    data = model.load_or_prepare_data()
    task = model.create_task(world, data)
    unsharded = _UnshardedModel(model, data, _copy_initial_tables(task), torch.optim.SGD)
    input_table = unsharded.tables["words"]
    output_table = unsharded.tables.get("outputs", input_table)

    arrays = data.map_split_arrays("train")
    chunks = arrays["pieces"].reshape(-1, 2)  # the start and stop of each chunk in `ids`
    ids = torch.tensor(arrays["id0"].astype(int))
    noise_weights = arrays["visits0"].astype(float) ** _NOISE_POWER
    order = RowShuffleOrder(len(chunks), model.config.seed, 0)

    for step in schedule_steps(task, len(chunks), 1, TrainingProgress()):
        negative_ids, log_counts = _draw_negatives(model, step.number, noise_weights)
        step_chunks = chunks[order.get_row_indices(step.examples)]

        loss = 0
        for start, stop in step_chunks:
            mask = torch.ones(1, stop - start)
            states = unsharded.dense.encoder(input_table[ids[None, start:stop]], mask)
            next_ids = ids[start + 1 : stop + 1]
            loss += reference.compute_sampled_softmax_loss(
                queries=unsharded.dense.head(states[0]),
                positives=output_table[next_ids],
                negatives=output_table[negative_ids],
                positive_ids=next_ids,
                negative_ids=negative_ids,
                log_counts=log_counts,
            )
        unsharded.update(loss / np.diff(step_chunks).sum())
    return unsharded.export_state()


def _copy_initial_tables(task):
    """Return each table of a single-rank task, with its rows in id order."""
    tables = {}
    for name, shard in task.tables.shards.items():
        row_indices = shard.layout.compute_row_indices(np.arange(shard.layout.size))
        tables[name] = shard.tensors["weight"][row_indices]
    return tables


def _read_ids_by_table(arrays, tables):
    return {
        name: torch.tensor(arrays[f"id{index}"].astype(int)) for index, name in enumerate(tables)
    }


def _standardize(values):
    return (values - values.mean()) / values.std(correction=0)


def _split_shuffled_rows(model, row_count):
    """Return the row indices of each global batch of the first epoch."""
    order = RowShuffleOrder(row_count, model.config.seed, 0)
    row_indices = torch.tensor(order.get_row_indices(range(row_count)))
    return row_indices.split(model.config.train.batch_size)


def _draw_negatives(model, step_number, noise_weights):
    """Return a step's negative ids, and the logarithm of each one's expected number of draws."""
    draws = np.random.default_rng([model.config.seed, step_number]).random(
        model.config.model.negatives
    )
    ids = noise_weights.cumsum().searchsorted(draws * noise_weights.sum())
    expected_counts = len(draws) * noise_weights[ids] / noise_weights.sum()
    return torch.tensor(ids), torch.tensor(np.log(expected_counts)).float()
