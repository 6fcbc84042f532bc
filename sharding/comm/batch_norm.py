"""Batch normalization over the global batch, on any device. `SyncBatchNorm` supports only GPUs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def has_batch_norm(module: nn.Module) -> bool:
    """Return whether `module` contains a `BatchNorm1d` layer."""
    return any(isinstance(layer, nn.BatchNorm1d) for layer in module.modules())


def synchronize_batch_norm(module: nn.Module) -> None:
    """Convert the `BatchNorm1d` layers of `module`, in place, to use all ranks' examples."""
    for layer in module.modules():
        if type(layer) is nn.BatchNorm1d:
            layer.__class__ = _GlobalBatchNorm


class _GlobalBatchNorm(nn.BatchNorm1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalize `input`, of shape `[batch, channels]` or `[batch, channels, length]`."""
        # In training, `BatchNorm1d` rejects a batch of one example.
        if not self.training or (dist.get_world_size() == 1 and len(input) > 1):
            return super().forward(input)

        channels_last = input.transpose(1, -1)
        output, mean, variance, count = _GlobalNormalization.apply(
            channels_last.flatten(0, -2).float(), self.eps
        )
        self._update_running_statistics(mean, variance, count)
        if self.affine:
            output = torch.addcmul(self.bias, output, self.weight)
        return output.view(channels_last.shape).transpose(1, -1).to(input.dtype)

    def _update_running_statistics(
        self, mean: torch.Tensor, variance: torch.Tensor, count: torch.Tensor
    ) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1

        # Without a momentum, the statistics are cumulative averages.
        weight = self.momentum or 1 / self.num_batches_tracked
        unbiased_variance = variance * count / (count - 1).clamp_min(1)
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(unbiased_variance, weight)


class _GlobalNormalization(torch.autograd.Function):
    """Standardizes the columns of float32 `[row_count, channels]` over the rows of all ranks."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, eps: float) -> Any:
        """Return the standardized rows, and each channel's mean, biased variance and row count."""
        # To avoid cancellation, deviations are squared about the local mean and summed in float64.
        local_count = len(rows)
        local_mean = rows.sum(0) / max(local_count, 1)
        centered = rows - local_mean
        squared_deviations = (centered * centered).sum(0).double()
        local_mean = local_mean.double()

        moments = torch.stack(
            [
                torch.full_like(local_mean, local_count),
                local_count * local_mean,
                squared_deviations + local_count * local_mean.square(),
            ]
        )
        dist.all_reduce(moments)
        count, total, total_of_squares = moments
        mean = total / count
        variance = (total_of_squares / count - mean.square()).clamp_min(0).float()

        inverse_std = (variance + eps).rsqrt()
        output = centered.add_((local_mean - mean).float()).mul_(inverse_std)

        mean = mean.float()
        count = count.float()
        ctx.save_for_backward(output, inverse_std, count)
        ctx.mark_non_differentiable(mean, variance, count)
        return output, mean, variance, count

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        output, inverse_std, count = ctx.saved_tensors
        output_gradient = gradients[0]

        sums = torch.stack([output_gradient.sum(0), (output_gradient * output).sum(0)])
        dist.all_reduce(sums)
        mean_gradient, mean_projection = sums / count

        input_gradient = output_gradient - mean_gradient
        input_gradient.addcmul_(output, mean_projection, value=-1).mul_(inverse_std)
        return input_gradient, None
