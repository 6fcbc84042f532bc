"""The settings that determine the structure of a PLE network."""

from pathlib import Path

import pytest
import torch

from shardvec import Inputs
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.modules.inputs import Shape

SHAPE = Shape(fields=["user", "item"], dim=4, numeric=0, outputs=2)
SHARED_EXPERT_COUNT = 2
BATCH_SIZE = 16


def count_contributing_experts(label_index, *overrides):
    """Count the experts that get a gradient from the logit of one label.

    Returns:
        For each level, the counts among the first label's, the second label's and the shared
        experts.
    """
    common_overrides = ["run_dir=unused", "data.train=unused.csv", "data.label=[click,like]"]
    model = load_model(
        "ple", [*common_overrides, f"model.experts={SHARED_EXPERT_COUNT}", *overrides]
    )
    torch.manual_seed(0)
    network = model.build_network(SHAPE, Path("unused"))
    fields = torch.randn(BATCH_SIZE, len(SHAPE.fields), SHAPE.dim)

    logits = network(Inputs(fields, torch.empty(BATCH_SIZE, 0), None, None))
    logits[:, label_index].sum().backward()

    return [
        [sum(map(has_gradient, experts)) for experts in level.experts] for level in network.levels
    ]


def has_gradient(module):
    gradients = [parameter.grad for parameter in module.parameters()]
    return any(gradient is not None and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("expert_count", [1, 3])
def test_own_experts_sets_the_number_of_label_specific_experts(expert_count):
    overrides = ["model.levels=1", f"model.own_experts={expert_count}"]

    assert count_contributing_experts(0, *overrides) == [[expert_count, 0, SHARED_EXPERT_COUNT]]
    assert count_contributing_experts(1, *overrides) == [[0, expert_count, SHARED_EXPERT_COUNT]]


@pytest.mark.parametrize("level_count", [1, 2, 3])
def test_levels_sets_the_number_of_expert_layers(level_count):
    counts = count_contributing_experts(0, f"model.levels={level_count}", "model.own_experts=1")

    # Below the last level, the shared gate also mixes in the other label's expert.
    lower_levels = [[1, 1, SHARED_EXPERT_COUNT]] * (level_count - 1)
    assert counts == [*lower_levels, [1, 0, SHARED_EXPERT_COUNT]]
