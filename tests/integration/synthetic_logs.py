"""Generated logs: one with several labels for click models, and one of events for sequences."""

import numpy as np
import pandas as pd

LABELS = ["click", "like", "share", "seconds"]
MULTI_LABEL_OVERRIDES = [f"data.label=[{','.join(LABELS)}]", "data.categorical=[user,item,shop]"]
SINGLE_LABEL_OVERRIDES = ["data.label=click", "data.categorical=[user,item,shop]"]
TABLE_WIDTHS = {"user": 4, "item": 16, "shop": 128}

EVENT_ITEM_COUNT = 60
EVENT_LOG_OVERRIDES = [
    "data.user=user",
    "data.item=item",
    "data.time=at",
    "model.dim=16",
    "model.layers=1",
    "model.length=6",
    "model.negatives=40",
    "model.dropout=0",
]


def generate_multi_label_log(seed, row_count):
    """Return a data frame with the ids `user`, `item` and `shop`, and the four `LABELS`.

    `click` is binary and depends on the item. `like` is binary, depends on the user, and is missing
    in half of the rows. `share` is a probability that depends on the shop. `seconds` is a
    regression target that depends on the item. The columns `a` and `b` are constant.
    """
    rng = np.random.default_rng(seed)
    users = rng.integers(40, size=row_count)
    items = rng.integers(30, size=row_count)
    shops = rng.integers(5, size=row_count)

    is_clicked = rng.random(row_count) < np.where(items % 2 == 1, 0.9, 0.1)
    is_like_missing = rng.random(row_count) < 0.5
    is_liked = rng.random(row_count) < np.where(users % 4 == 0, 0.52, 0.02)
    return pd.DataFrame(
        {
            "user": users,
            "item": items,
            "shop": shops,
            "a": "same",
            "b": "same",
            "click": is_clicked.astype(int),
            "like": np.where(is_like_missing, np.nan, is_liked),
            "share": 0.05 + shops * 0.22,
            "seconds": 5000 + 1000.0 * (items % 3) + rng.normal(0, 300, row_count),
        }
    )


def write_multi_label_train_log(directory):
    path = directory / "train.csv"
    generate_multi_label_log(seed=0, row_count=8000).to_csv(path, index=False)
    return path


def write_multi_label_test_log(directory):
    path = directory / "test.csv"
    generate_multi_label_log(seed=1, row_count=1500).to_csv(path, index=False)
    return path


def generate_event_log():
    """Return shuffled events in which each user steps through the item ids in one direction.

    User `u{n}` has `3 + n % 9` events, one a day. `from_end` is 1 for a user's last event.
    """
    rng = np.random.default_rng(0)
    rows = []
    for user in range(600):
        length = 3 + user % 9
        direction = 1 if user % 2 == 0 else -1
        first_item = rng.integers(EVENT_ITEM_COUNT)
        items = (first_item + direction * np.arange(length)) % EVENT_ITEM_COUNT
        rows += [(f"u{user}", item, day, length - day) for day, item in enumerate(items)]

    events = pd.DataFrame(rows, columns=["user", "item", "day", "from_end"])
    events["at"] = pd.Timestamp("2026-01-25") + pd.to_timedelta(events["day"], "D")
    return events.sample(frac=1, random_state=0)
