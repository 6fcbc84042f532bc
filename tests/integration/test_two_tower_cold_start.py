"""What a two-tower model recommends to users who are absent from its training data."""

import numpy as np
import pandas as pd
import pytest

from tests.support import evaluate_on_file


@pytest.mark.any_device
@pytest.mark.parametrize("overrides", [[], ["data.user_features=group"]], ids=["ids", "features"])
def test_recall_for_unknown_users_matches_the_popularity_baseline(
    train_model, world, tmp_path, overrides
):
    users = np.arange(900).repeat(10)
    items = np.random.default_rng(0).zipf(1.3, len(users)) % 400
    groups = [f"g{user % 3}" for user in users]
    rows = pd.DataFrame({"user": users, "item": items, "group": groups})
    train_rows = rows[:8000]
    test_rows = rows[8000:]
    train_rows.to_csv(tmp_path / "train.csv")
    test_rows.to_csv(tmp_path / "test.csv")

    popular_items = train_rows["item"].value_counts().index[:20]
    test_pairs = test_rows.drop_duplicates()
    is_hit = test_pairs["item"].isin(popular_items)
    baseline_recall = is_hit.groupby(test_pairs["user"]).mean().mean()

    data_overrides = [f"data.train={tmp_path}/train.csv", "data.user=user", "data.item=item"]
    run_dir = train_model("two_tower", tmp_path / "run", *data_overrides, *overrides)
    metrics = evaluate_on_file(world, run_dir, tmp_path / "test.csv")
    assert metrics["recall@20"] >= 0.95 * baseline_recall
