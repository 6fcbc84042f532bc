"""The sequence encoder for text and item lists: a running mean, an LSTM or a Transformer.

The attribute names of submodules are keys in checkpoints.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from ..config.dense import EncoderOptions
from ..data.chunks import Packing

_SINUSOID_BASE = 10_000
_BYTE_VALUES = 256
_BYTES_PER_DRAW = 8


class SequenceEncoder(nn.Module):
    """Computes a state for each item. Padding comes last, and affects no state before it."""

    def __init__(self, options: EncoderOptions, *, is_causal: bool) -> None:
        super().__init__()
        self.kind = options.encoder
        self.is_causal = is_causal
        self.position_encoding = options.positions
        self.head_count = options.heads
        self.dropout = _ByteDropout(options.dropout)
        if self.kind == "lstm":
            self.lstm = nn.LSTM(options.dim, options.dim, options.layers, batch_first=True)
        elif self.kind == "transformer":
            self.blocks = nn.ModuleList(_TransformerBlock(options) for _ in range(options.layers))
            self.norm = nn.LayerNorm(options.dim)

    def forward(self, vectors: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Encode padded sequences.

        Args:
            vectors: [batch, length, dim] item embeddings.
            mask: [batch, length] bool, false for padding.

        Returns:
            [batch, length, dim] states.
        """
        if self.kind == "transformer":
            positions = torch.arange(mask.shape[1], device=mask.device)
            attention_mask = None
            if not self.is_causal:
                # An empty sequence attends to its first padding, or its softmax would be undefined.
                attention_mask = (mask | (positions == 0))[:, None]
            return self._run_transformer(vectors, positions, attention_mask, packing=None)

        vectors = vectors * math.sqrt(vectors.shape[2])
        if self.kind == "mean":
            return vectors.cumsum(1) / mask.cumsum(1).clamp_min(1)[..., None]
        states, _ = self.lstm(self.dropout(vectors.float()))
        return states

    def encode_packed(self, items: torch.Tensor, packing: Packing[torch.Tensor]) -> torch.Tensor:
        """Encode concatenated sequences: [items, dim] embeddings to [items, dim] states.

        For a Transformer, a row of the grid may hold several sequences. Only attention uses the
        grid, so the other layers spend no time on padding.
        """
        chunk_ids = packing.chunk_ids
        if self.kind == "transformer":
            is_same_chunk = chunk_ids[:, None] == chunk_ids[..., None]
            return self._run_transformer(items, packing.positions, is_same_chunk, packing)
        return _gather_from_grid(self(_scatter_to_grid(items, packing), chunk_ids > 0), packing)

    def _run_transformer(
        self,
        vectors: torch.Tensor,
        positions: torch.Tensor,
        attention_mask: torch.Tensor | None,
        packing: Packing | None,
    ) -> torch.Tensor:
        """Add the position encoding, and apply the blocks.

        Args:
            vectors: [batch, length, dim], or [items, dim] with `packing`.
            positions: Each item's position in its sequence: [length], or [items] with `packing`.
            attention_mask: [grid rows, queries or 1, keys] bool, true where attention is allowed.
                A causal encoder adds its mask to this one, and accepts None.
            packing: The layout of concatenated sequences.
        """
        dim = vectors.shape[-1]
        length = packing.chunk_ids.shape[1] if packing else len(positions)
        columns = torch.arange(length, device=vectors.device)
        vectors = vectors * math.sqrt(dim)
        distances = (columns[:, None] - columns)[None]

        if self.is_causal:
            is_past = distances >= 0
            attention_mask = is_past if attention_mask is None else attention_mask & is_past
        assert attention_mask is not None

        if self.position_encoding == "sines":
            vectors = vectors + _compute_sinusoids(positions, dim)
            bias = attention_mask[:, None]
        else:
            # ALiBi (Press et al., 2022): each head penalizes distance with a different slope.
            heads = torch.arange(self.head_count, device=columns.device)
            slopes = 2 ** (-4 * heads / self.head_count - 1)
            penalties = -slopes[:, None, None] * distances.abs()
            bias = torch.where(attention_mask[:, None], penalties, -torch.inf)

        states = self.dropout(vectors)
        for block in self.blocks:
            states = block(states, bias, packing)
        return self.norm(states)


class _TransformerBlock(nn.Module):
    """A pre-norm block. Unlike torch's, it has no attention dropout, which is very slow on CPUs."""

    def __init__(self, options: EncoderOptions) -> None:
        super().__init__()
        dim = options.dim
        self.head_count = options.heads
        self.dropout = _ByteDropout(options.dropout)
        # `split` projects to queries, keys and values, and `join` is the output projection.
        self.split = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.join = nn.Linear(dim, dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )

    def forward(
        self, states: torch.Tensor, bias: torch.Tensor, packing: Packing | None
    ) -> torch.Tensor:
        projections = self.split(states)
        if packing:
            projections = _scatter_to_grid(projections, packing)
        # Each is [batch, heads, length, dim / heads].
        queries, keys, values = projections.unflatten(2, (3, self.head_count, -1)).permute(
            2, 0, 3, 1, 4
        )

        attended = functional.scaled_dot_product_attention(queries, keys, values, bias)
        attended = attended.transpose(1, 2).flatten(2)
        if packing:
            attended = _gather_from_grid(attended, packing)

        states = states + self.dropout(self.join(attended))
        return states + self.dropout(self.mlp(states))


class _ByteDropout(nn.Dropout):
    """Dropout that uses one random byte per value on a CPU, with `p` rounded to 1/256.

    The CPU generator is serial, so splitting each 64-bit draw into bytes saves 7 of 8 draws.
    """

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p and values.is_cpu):
            return super().forward(values)

        draws = torch.empty(values.numel() // _BYTES_PER_DRAW + 1, dtype=torch.int64)
        draws.random_(torch.iinfo(torch.int64).min, None)
        random_bytes = draws.view(torch.uint8)[: values.numel()].view_as(values)

        threshold = min(round(_BYTE_VALUES * self.p), _BYTE_VALUES - 1)
        scale = _BYTE_VALUES / (_BYTE_VALUES - threshold)
        return values * ((random_bytes >= threshold) * scale).to(values.dtype)


def _scatter_to_grid(items: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Convert [items, dim] to [grid rows, grid width, dim], with zeros as padding."""
    grid = items.new_zeros(packing.chunk_ids.numel(), items.shape[1])
    return grid.index_copy_(0, packing.cells, items).unflatten(0, packing.chunk_ids.shape)


def _gather_from_grid(grid: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Invert `_scatter_to_grid`."""
    return grid.flatten(0, 1).index_select(0, packing.cells)


def _compute_sinusoids(positions: torch.Tensor, dim: int) -> torch.Tensor:
    """Return the [positions, dim] sinusoidal position encoding (Vaswani et al., 2017)."""
    columns = torch.arange(dim, device=positions.device)
    angles = positions[:, None] / _SINUSOID_BASE ** (columns // 2 * 2 / dim)
    phases = columns % 2 * (math.pi / 2)  # odd columns hold cosines
    return (angles + phases).sin()
