"""The sequence encoders."""

import pytest
import torch

from shardvec.trainer.config.dense import EncoderOptions
from shardvec.trainer.modules.encoder import SequenceEncoder


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("encoder_kind", ["mean", "lstm", "transformer"])
def test_padding_does_not_change_the_outputs(encoder_kind, is_causal):
    torch.manual_seed(0)
    options = EncoderOptions(kind="x", dim=8, encoder=encoder_kind, layers=2)
    encoder = SequenceEncoder(options, is_causal=is_causal).eval()
    lengths = torch.tensor([4, 0, 2])
    vectors = torch.randn(3, 9, 8)
    mask = torch.arange(9) < lengths[:, None]
    # The same sequences with less padding, whose values are zeros rather than random.
    trimmed_mask = mask[:, :4]
    trimmed_vectors = vectors[:, :4] * trimmed_mask[..., None]

    outputs = encoder(vectors, mask)
    trimmed_outputs = encoder(trimmed_vectors, trimmed_mask)

    torch.testing.assert_close(outputs[mask], trimmed_outputs[trimmed_mask])
    assert outputs.isfinite().all()
