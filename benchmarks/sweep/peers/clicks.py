"""The peer of the click models: FuxiCTR, with its usual Adam optimizer.

Its layers have the same sizes as Shardvec's, and it uses Shardvec's batch size.
"""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from fuxictr.features import FeatureMap
from fuxictr.preprocess import FeatureProcessor, build_dataset
from fuxictr.preprocess.build_dataset import transform
from fuxictr.pytorch.dataloaders import RankDataLoader

_ID_COLUMNS = ["user", "item", *(f"c{index}" for index in range(12))]
# For each kind, the model's directory in FuxiCTR's model_zoo, and its class.
_ZOO_MODELS = {
    "dlrm": ("DLRM", "DLRM"),
    "dcnv2": ("DCNv2", "DCNv2"),
    "deepfm": ("DeepFM/DeepFM_torch", "DeepFM"),
    "finalmlp": ("FinalMLP", "FinalMLP"),
    "din": ("DIN", "DIN"),
}
_MIN_STEPS_PER_EPOCH = 128
_MIN_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 4096
_INFERENCE_BATCH_SIZE = 8192
_WEIGHT_FILE = "peer"


def train_model(spec: SimpleNamespace) -> None:
    train_file = spec.config.data.train[0]
    settings = _build_data_settings(spec)
    prepared_path = build_dataset(FeatureProcessor(**settings), train_file, **settings)[0]
    model = _build_model(spec, settings)

    batch_size = _choose_batch_size(Path(train_file))
    loader = RankDataLoader(
        model.feature_map, "train", prepared_path, batch_size=batch_size, **settings
    )
    model._max_gradient_norm = 10  # `fit` would set this, but it requires validation data
    for batch in loader.make_iterator()[0]:
        model.train_step(batch)
    model.save_weights(_WEIGHT_FILE)


def evaluate_model(spec: SimpleNamespace) -> dict[str, float]:
    model, batches = _load_model_and_held_out_batches(spec)
    return {"auc": model.evaluate(batches)["AUC"]}


def write_predictions(spec: SimpleNamespace) -> None:
    model, batches = _load_model_and_held_out_batches(spec)
    np.savetxt("peer.csv", model.predict(batches))


def _choose_batch_size(train_file: Path) -> int:
    with train_file.open("rb") as file:
        line_count = sum(1 for _ in file)
    return min(max(line_count // _MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


def _load_model_and_held_out_batches(spec: SimpleNamespace) -> tuple[Any, Iterable]:
    settings = _build_data_settings(spec)
    encoder = FeatureProcessor(**settings).load_pickle()
    transform(encoder, encoder.preprocess(encoder.read_data(spec.held_out)), "test")
    prepared_path = f"{encoder.data_dir}/test"

    model = _build_model(spec, settings)
    model.load_weights(_WEIGHT_FILE)
    loader = RankDataLoader(
        model.feature_map, "test", None, None, prepared_path, _INFERENCE_BATCH_SIZE, **settings
    )
    return model, loader.make_iterator()


def _build_data_settings(spec: SimpleNamespace) -> dict[str, Any]:
    """Describe the columns of the click logs in `benchmarks.inputs`."""
    history = {"name": "past", "dtype": "str", "type": "sequence", "splitter": "|", "max_len": 6}
    if spec.config.model.kind == "din":
        history |= {"share_embedding": "item", "feature_encoder": None}
    columns = [
        {"name": _ID_COLUMNS, "dtype": "str", "type": "categorical"},
        {"name": "price", "dtype": "float", "type": "numeric", "normalizer": "StandardScaler"},
        history,
    ]
    return {
        "feature_cols": [column | {"active": True} for column in columns],
        "label_col": {"name": "click", "dtype": "float"},
        "min_categr_count": spec.config.data.min_count,
        "data_format": "csv",
        "data_root": "fuxictr",
        "dataset_id": "log",
        "num_workers": 1,
    }


def _build_model_settings(config: SimpleNamespace) -> dict[str, Any]:
    """Return the settings of all models together. Each model ignores those that it lacks."""
    hidden_sizes = config.model.hidden
    return {
        "top_mlp_units": hidden_sizes,
        "parallel_dnn_hidden_units": hidden_sizes,
        "hidden_units": hidden_sizes,
        "mlp1_hidden_units": hidden_sizes,
        "dnn_hidden_units": hidden_sizes,
        "bottom_mlp_units": [64],
        "num_cross_layers": 2,
        "mlp2_hidden_units": [128],
        "num_heads": 4,
        "attention_hidden_units": [32],
        "din_target_field": "item",
        "din_sequence_field": "past",
        "optimizer": "adam",
        "learning_rate": config.train.dense_lr,
        "verbose": 0,
        "loss": "binary_crossentropy",
        "metrics": ["AUC"],
        "model_root": "fuxictr",
    }


def _build_model(spec: SimpleNamespace, data_settings: dict[str, Any]) -> Any:
    kind = spec.config.model.kind
    zoo_directory, class_name = _ZOO_MODELS[kind]
    sys.path.insert(0, f"{spec.peer_directory}/model_zoo/{zoo_directory}")

    settings = data_settings | {"embedding_dim": spec.config.model.dim}
    feature_map = FeatureMap("log", "fuxictr/log")
    feature_map.load("fuxictr/log/feature_map.json", settings)
    settings |= _build_model_settings(spec.config)

    model_class = getattr(importlib.import_module("src"), class_name)
    model = model_class(feature_map, **settings)
    if kind == "dlrm":
        model.bottom_mlp.register_forward_pre_hook(_convert_numeric_input)
    return model


def _convert_numeric_input(module: Any, inputs: tuple) -> Any:
    """FuxiCTR's loader gives float64 of shape [batch], but its MLP needs float32 [batch, 1]."""
    return inputs[0].float()[:, None]


JOBS = {"train": train_model, "evaluate": evaluate_model, "predict": write_predictions}
