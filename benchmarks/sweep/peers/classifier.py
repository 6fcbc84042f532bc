"""The peer of `classifier`: fastText's supervised model."""

import os
from pathlib import Path
from types import SimpleNamespace

import fasttext

_MODEL_FILE = "peer"


def train_model(spec: SimpleNamespace) -> None:
    config = spec.config
    model = fasttext.train_supervised(
        config.data.train[0],
        dim=config.model.dim,
        epoch=config.train.epochs,
        thread=len(os.sched_getaffinity(0)),
        verbose=0,
    )
    model.save_model(_MODEL_FILE)


def evaluate_model(spec: SimpleNamespace) -> dict[str, float]:
    _, precision_at_1, _ = fasttext.load_model(_MODEL_FILE).test(spec.held_out)
    return {"accuracy": precision_at_1}


def write_predictions(spec: SimpleNamespace) -> None:
    model = fasttext.load_model(_MODEL_FILE)
    labels, scores = model.predict(Path(spec.held_out).read_text().splitlines())
    lines = (f"{label},{score}\n" for (label,), (score,) in zip(labels, scores, strict=True))
    Path("peer.csv").write_text("".join(lines))


JOBS = {"train": train_model, "evaluate": evaluate_model, "predict": write_predictions}
