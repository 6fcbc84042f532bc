"""Loading configs for the tests of trainer/config. No input file needs to exist."""

from shardvec.trainer.models.registry import load_model

REQUIRED_OVERRIDES = ["data.train=a.csv", "run_dir=run"]


def load_config(source, *overrides):
    return load_model(str(source), overrides).config


def load_click_config(kind, *overrides):
    return load_config(kind, *REQUIRED_OVERRIDES, "data.label=click", *overrides)
