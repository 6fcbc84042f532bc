"""Running the dense layers' forward and backward passes as one CUDA graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ....sharding.comm.cuda_graphs import capture_graph


class GraphedLoss(nn.Module):
    """Wraps a module that maps tensors to a loss, on which `backward()` is called directly.

    Inputs with the shapes of `example_inputs` replay the graph, and others run eagerly. The graph
    has no collectives, so ranks need not agree on which steps replay it.
    """

    def __init__(
        self, module: nn.Module, example_inputs: Sequence[torch.Tensor], is_compiled: bool
    ) -> None:
        super().__init__()
        self.module = module
        self._static_inputs = list(example_inputs)
        self._module_parameters = list(module.parameters())
        leaves = [*self._static_inputs, *self._module_parameters]
        compute_loss = torch.compile(module, dynamic=False) if is_compiled else module

        def run_forward_and_backward() -> None:
            loss = compute_loss(*self._static_inputs)
            trainable = [leaf for leaf in leaves if leaf.requires_grad]
            gradients = iter(torch.autograd.grad(loss, trainable, allow_unused=True))
            self._loss = loss.detach()
            self._gradients = [next(gradients) if leaf.requires_grad else None for leaf in leaves]

        # Libraries initialize during a warm-up run, which must not change the module's buffers.
        device = example_inputs[0].device
        device_module = torch.get_device_module(device)
        saved_buffers = [buffer.clone() for buffer in module.buffers()]
        stream = device_module.Stream()
        stream.wait_stream(device_module.current_stream())
        with device_module.stream(stream):
            run_forward_and_backward()
            for buffer, saved in zip(module.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved)
        self._replay = capture_graph(run_forward_and_backward, device, stream)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        pairs = list(zip(self._static_inputs, inputs, strict=True))
        if any(static.shape != tensor.shape for static, tensor in pairs):
            return self.module(*inputs)
        with torch.no_grad():
            for static, tensor in pairs:
                static.copy_(tensor)
        self._replay()
        return _PrecomputedLoss.apply(
            self._loss, self._gradients, *inputs, *self._module_parameters
        )


class _PrecomputedLoss(torch.autograd.Function):
    """A loss whose gradients with respect to `leaves` are already known."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, gradients: list[Any], *leaves: torch.Tensor) -> Any:
        ctx.gradients = gradients
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        # Autograd adopts a new view as `.grad`, whereas it would copy the tensor itself.
        views = (None if gradient is None else gradient.detach() for gradient in ctx.gradients)
        return None, None, *views
