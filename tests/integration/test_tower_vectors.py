"""The outputs of a tower, as `shardvec export --tower` reads them."""

import numpy as np
import pytest

from shardvec.trainer.models.registry import load_stored_model
from tests.support import read_vectors_by_key


@pytest.mark.any_device
def test_a_tower_with_only_an_id_outputs_its_normalized_rows(
    train_model, world, two_tower_overrides, tmp_path
):
    train_model("two_tower", tmp_path, *two_tower_overrides, "train.epochs=1", "model.prefixes=[4]")

    with load_stored_model(tmp_path).open_tower_vectors("item", lambda _: world) as (vectors, _):
        [(keys, outputs)] = vectors.iterate_blocks()

    rows_by_key = read_vectors_by_key(tmp_path, "item")
    rows = np.array([rows_by_key[key] for key in keys.to_pylist()])
    expected = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
