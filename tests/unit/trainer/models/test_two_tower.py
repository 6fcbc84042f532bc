"""The loss of the two-tower model, and the gradients that reach its tables."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from shardvec.sharding.comm.streams import SideStream
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.modules.sampled_softmax import group_negatives
from tests.support import read_stored_state


@pytest.mark.parametrize("prefix_weight", [0.25, 2])
def test_prefix_weight_scales_the_loss_of_each_prefix(two_tower_overrides, prefix_weight):
    overrides = [*two_tower_overrides, "run_dir=unused"]
    base_model = load_model("two_tower", overrides)
    prefix_model = load_model(
        "two_tower", [*overrides, "model.prefixes=[2,4]", f"model.prefix_weight={prefix_weight}"]
    )
    item_ids = np.arange(8)
    sample = group_negatives(item_ids, item_ids, expected_counts=np.ones(len(item_ids)))
    sample = sample.to_device(SideStream(torch.device("cpu")))
    torch.manual_seed(0)
    users = torch.randn(len(item_ids), 8)
    items = torch.randn(sample.ids.size, 8)

    losses = prefix_model.compute_loss(users, items, sample)

    expected = base_model.compute_loss(users, items, sample)
    for length in (2, 4):
        prefix_losses = base_model.compute_loss(users[:, :length], items[:, :length], sample)
        expected += prefix_weight * prefix_losses
    torch.testing.assert_close(losses, expected)


def count_updated_rows(state, table):
    """Count the rows that have had a nonzero gradient, which row-wise Adagrad accumulates."""
    return np.count_nonzero(state[f"{table}/state"])


@pytest.mark.any_device
@pytest.mark.parametrize("item_dropout", [0, 0.3, 0.7])
def test_item_dropout_is_the_fraction_of_item_ids_without_a_gradient(
    train_model, two_tower_overrides, tmp_path, item_dropout
):
    item_count = 200
    genre_count = 10

    # The step has one group of negatives, in which each item occurs once.
    train_model(
        "two_tower",
        tmp_path,
        *two_tower_overrides,
        "data.item_features=[genre]",
        f"model.item_dropout={item_dropout}",
        "model.negatives=4000",
        "model.graph_start=false",
        "train.l2=0",
        "train.stop_at_step=1",
    )

    state = read_stored_state(tmp_path)
    dropped_fraction = 1 - count_updated_rows(state, "item") / item_count
    assert dropped_fraction == pytest.approx(item_dropout, rel=0.25)
    assert count_updated_rows(state, "genre") == genre_count


@pytest.mark.any_device
def test_table_width_used_by_one_tower_trains_with_an_encoder_and_l2(train_model, tmp_path):
    """The user tower has no field of width 4, so its batch for that group of tables is empty."""
    rows = [
        {
            "user": f"u{index % 9}",
            "item": f"i{index % 7}",
            "tags": ["common", f"t{index % 7}"],
            "genre": f"g{index % 7 % 3}",
        }
        for index in range(200)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")

    run_dir = train_model(
        "two_tower",
        tmp_path / "run",
        f"data.train={tmp_path}/log.parquet",
        "data.user=user",
        "data.item=item",
        "data.item_features=[tags,genre]",
        "data.features.genre.dim=4",
        "model.dim=8",
        "model.encoder=transformer",
        "train.l2=1",
        "train.epochs=1",
    )

    state = read_stored_state(run_dir)
    assert state["genre/weight"].shape[1] == 4
    assert all(np.isfinite(tensor).all() for tensor in state.values())
    for table, id_count in {"user": 9, "item": 7, "tags": 8, "genre": 3}.items():
        assert count_updated_rows(state, table) == id_count, table
