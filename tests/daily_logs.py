"""A synthetic click log with one file for each day, and a user population that changes daily."""

import numpy as np
import pandas as pd

# Overrides that train a small click model on the log.
CLICKS = ["data.label=click", "data.categorical=[user,item]", "model.dim=8", "model.hidden=[8]"]

_ACTIVE_USER_COUNT = 200
_NEW_USERS_PER_DAY = 40
_ITEM_COUNT = 30
_FIRST_TIMESTAMP = 1_772_000_000
_SECONDS_PER_DAY = 86_400


def create_day(day, rows=600):
    """Return `rows` rows for the day number `day`, which is also the random seed.

    The click probability is higher for odd item ids and for odd user ids.
    """
    rng = np.random.default_rng(day)
    users = _NEW_USERS_PER_DAY * day + rng.integers(_ACTIVE_USER_COUNT, size=rows)
    items = rng.integers(_ITEM_COUNT, size=rows)
    click_probabilities = 0.15 + 0.6 * (items % 2) + 0.2 * (users % 2)
    clicks = rng.random(rows) < click_probabilities
    return pd.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item": items,
            "click": clicks.astype(int),
            "time": _FIRST_TIMESTAMP + _SECONDS_PER_DAY * day,
        }
    )


def write_days(directory, days, rows=600):
    """Write `day-N.csv` for each N in `days`, and return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for day in days:
        path = directory / f"day-{day}.csv"
        create_day(day, rows).to_csv(path, index=False)
        paths.append(path)
    return paths
