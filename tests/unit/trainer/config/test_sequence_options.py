"""The `model` settings of the sequence model."""

import pytest

from shardvec import UserError
from shardvec.trainer.models.registry import load_model


def test_tied_tables_must_have_the_same_width(sequence_overrides):
    overrides = [*sequence_overrides, "run_dir=unused", "model.tied=true", "model.output_dim=8"]

    with pytest.raises(UserError, match="tied tables cannot differ: dim is 16, output_dim 8"):
        load_model("sequence", overrides)
