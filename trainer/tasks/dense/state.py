"""Converting dense layers and their optimizer to and from a flat dict of tensors.

The keys are `model/<name>` and `optimizer/<parameter name>/<state name>`.
"""

import torch


def export_dense_state(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> dict[str, torch.Tensor]:
    """Return the state of `model` and `optimizer`. The tensors are not copied."""
    state = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for parameter_name, parameter in model.named_parameters():
        for state_name, tensor in optimizer.state.get(parameter, {}).items():
            if tensor is not None:
                state[f"optimizer/{parameter_name}/{state_name}"] = tensor
    return state


def import_dense_state(
    state: dict[str, torch.Tensor],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Load the result of `export_dense_state` into `model`, and into `optimizer` if given."""
    model.load_state_dict(_select_by_prefix(state, "model/"))
    if optimizer is None:
        return

    # An optimizer's state dict identifies each parameter by its index.
    optimizer_state = {}
    for index, (name, _) in enumerate(model.named_parameters()):
        if parameter_state := _select_by_prefix(state, f"optimizer/{name}/"):
            optimizer_state[index] = parameter_state
    optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})


def _select_by_prefix(state: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """Return the entries whose keys start with `prefix`, with that prefix removed."""
    return {
        key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)
    }
