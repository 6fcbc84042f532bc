"""The smallest module that `custom` can train."""

import torch


class Linear(torch.nn.Linear):
    def __init__(self, shape):
        super().__init__(shape.flat, 1)

    def forward(self, inputs):
        return super().forward(inputs.flat())
