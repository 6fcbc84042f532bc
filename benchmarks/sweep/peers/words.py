"""The peer of the word models: gensim, with Stanford's programs for training GloVe."""

from pathlib import Path
from types import SimpleNamespace

from gensim.models import KeyedVectors

from benchmarks.word_peers import train_gensim, train_glove

_VECTOR_FILE = "peer"


def train_vectors(spec: SimpleNamespace) -> None:
    if spec.config.model.kind == "glove":
        result = train_glove(spec.config, Path(spec.peer_directory))
    else:
        result = train_gensim(spec.config)
    result.vectors.save(_VECTOR_FILE)


def import_shardvec_vectors(spec: SimpleNamespace) -> None:
    """Convert Shardvec's export, so that the later jobs can run after training has timed out."""
    KeyedVectors.load_word2vec_format("shardvec.bin", binary=True).save(_VECTOR_FILE)


def evaluate_vectors(spec: SimpleNamespace) -> dict[str, float]:
    _, spearman, _ = _load_vectors().evaluate_word_pairs(spec.held_out, delimiter=" ")
    return {"spearman": spearman.statistic}


def export_vectors(spec: SimpleNamespace) -> None:
    _load_vectors().save_word2vec_format("peer.bin", binary=True)


def find_neighbors(spec: SimpleNamespace) -> list[tuple[str, float]]:
    return _load_vectors().most_similar(spec.query_key)


def _load_vectors() -> KeyedVectors:
    return KeyedVectors.load(_VECTOR_FILE, mmap="r")


JOBS = {
    "train": train_vectors,
    "adopt": import_shardvec_vectors,
    "evaluate": evaluate_vectors,
    "export": export_vectors,
    "neighbors": find_neighbors,
}
