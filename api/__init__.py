"""Shardvec trains embedding tables too large for one device."""

import importlib
from typing import TYPE_CHECKING, Any

from shardvec.sharding.errors import UserError

if TYPE_CHECKING:
    from shardvec.embeddings import Embeddings
    from shardvec.runs import Run, train
    from shardvec.sharded_embedding import ShardedEmbedding
    from shardvec.trainer.modules.inputs import Inputs, Shape
    from shardvec.trainer.serving.scorer import Scorer

__all__ = [
    "Embeddings",
    "Inputs",
    "Run",
    "Scorer",
    "Shape",
    "ShardedEmbedding",
    "UserError",
    "train",
]

# These are imported on first use, because every command imports this package and most need none.
_MODULES_BY_NAME = {
    "Embeddings": "shardvec.embeddings",
    "Run": "shardvec.runs",
    "train": "shardvec.runs",
    "ShardedEmbedding": "shardvec.sharded_embedding",
    "Inputs": "shardvec.trainer.modules.inputs",
    "Shape": "shardvec.trainer.modules.inputs",
    "Scorer": "shardvec.trainer.serving.scorer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'shardvec' has no attribute {name!r}")
    module = importlib.import_module(_MODULES_BY_NAME[name])
    return getattr(module, name)
