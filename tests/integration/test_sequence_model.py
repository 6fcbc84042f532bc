"""Training a sequence model on a column of lists, and predicting with it.

Each list of `sequence_overrides` counts up or down, so two items determine the next one.
"""

import numpy as np
import pytest

from tests.integration.model_support import predict_on_columns, read_metric

pytestmark = pytest.mark.any_device


@pytest.fixture(
    scope="module", params=["model.tied=true", "model.output_dim=24", "model.encoder=lstm"]
)
def sequence_run(request, train_model, sequence_overrides, tmp_path_factory):
    return train_model(
        "sequence",
        tmp_path_factory.mktemp("sequence"),
        *sequence_overrides,
        request.param,
        "train.epochs=12",
        "train.lr=0.2",
        "train.dense_lr=0.01",
    )


def test_next_item_is_learned(sequence_run):
    assert read_metric(sequence_run, "ndcg@10") > 0.8


def test_every_list_gets_a_next_item(sequence_run, world, tmp_path):
    lists = {"items": [[1, 2, 3], []]}

    results = predict_on_columns(world, sequence_run, tmp_path, lists, count=1)

    assert results["row"] == [0, 1]
    assert results["item"][0] == "4"


def test_every_position_gets_a_contextual_vector(sequence_run, world, tmp_path):
    lists = {"items": [[1, 2], [], [3, 2, 99]]}

    results = predict_on_columns(world, sequence_run, tmp_path, lists, vectors=True)

    assert results["row"] == [0, 0, 2, 2, 2]
    assert results["position"] == [0, 1, 0, 1, 2]
    assert results["key"] == ["1", "2", "3", "2", None]
    # Both are vectors of item 2, after different items.
    assert not np.allclose(results["vector"][1], results["vector"][3], atol=0.1)
