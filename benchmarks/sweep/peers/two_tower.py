"""The peer of `two_tower`: implicit's ALS.

It runs its default 15 iterations, with the regularization and alpha that do best on Gowalla.
"""

from types import SimpleNamespace

import numpy as np
import pyarrow.csv
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

_MODEL_FILE = "peer.npz"
_SEEN_FILE = "seen.npz"
_KEY_FILE = "keys.npz"


@threadpool_limits.wrap(1, "blas")  # as implicit recommends, since it runs its own threads
def train_model(spec: SimpleNamespace) -> None:
    users, items = _read_pairs(spec.config.data.train[0])
    user_keys, user_ids = np.unique(users, return_inverse=True)
    item_keys, item_ids = np.unique(items, return_inverse=True)
    # Repeated pairs are summed, and `sign` reduces each sum to 1.
    seen = sparse.csr_matrix((np.ones(len(user_ids), np.float32), (user_ids, item_ids))).sign()

    model = AlternatingLeastSquares(spec.config.model.dim, regularization=60, alpha=60)
    model.fit(seen, show_progress=False)

    model.save(_MODEL_FILE)
    sparse.save_npz(_SEEN_FILE, seen, compressed=False)
    np.savez(_KEY_FILE, users=user_keys, items=item_keys)


def evaluate_model(spec: SimpleNamespace) -> dict[str, float]:
    """Return the mean recall of the users, on their distinct pairs that training did not have."""
    users, items = _read_pairs(spec.held_out)
    top_items, is_new = _recommend_items(users, items, count=20)

    new_pairs = np.stack([users, items])[:, is_new]
    _, first_indices = np.unique(new_pairs, axis=1, return_index=True)
    rows = np.flatnonzero(is_new)[first_indices]
    _, user_indices, pair_counts = np.unique(users[rows], return_inverse=True, return_counts=True)

    is_hit = (top_items[rows] == items[rows, None]).any(axis=1)
    return {"recall@20": (is_hit / pair_counts[user_indices]).sum() / len(pair_counts)}


def write_predictions(spec: SimpleNamespace) -> None:
    users, items = _read_pairs(spec.held_out)
    top_items, _ = _recommend_items(users, items, count=10)
    np.savetxt("peer.csv", top_items, "%d")


def _read_pairs(path: str) -> tuple[np.ndarray, np.ndarray]:
    table = pyarrow.csv.read_csv(path)
    return table["user"].to_numpy(), table["item"].to_numpy()


def _recommend_items(
    users: np.ndarray, items: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of each row's `count` best items, and whether the row's pair is new."""
    model = AlternatingLeastSquares.load(_MODEL_FILE)
    seen = sparse.load_npz(_SEEN_FILE)
    keys = np.load(_KEY_FILE)
    item_keys = keys["items"]
    user_ids = _find_ids(keys["users"], users)
    item_ids = _find_ids(item_keys, items)

    is_seen = (seen[user_ids, item_ids].A1 > 0) & (item_keys[item_ids] == items)
    top_ids, _ = model.recommend(user_ids, seen[user_ids], N=count)
    return item_keys[top_ids], ~is_seen


def _find_ids(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each key's index in `sorted_keys`. An unknown key gets that of an adjacent key."""
    return sorted_keys.searchsorted(keys).clip(max=len(sorted_keys) - 1)


JOBS = {"train": train_model, "evaluate": evaluate_model, "predict": write_predictions}
