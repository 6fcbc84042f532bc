"""The grouped sampled softmax, against a reference that scores one group at a time."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.comm.streams import SideStream
from shardvec.trainer.modules.sampled_softmax import compute_sampled_softmax_loss, group_negatives
from tests import reference

ITEM_COUNT = 12
DIM = 5


def create_vectors(rng, count):
    return torch.tensor(rng.normal(size=(count, DIM)), dtype=torch.float32, requires_grad=True)


@given(
    query_count=st.integers(0, 40),
    negative_count=st.integers(4, 30),
    group_count=st.integers(1, 4),
    first_query=st.integers(0, 9),
    seed=st.integers(0, 99),
)
def test_loss_and_gradients_match_the_reference(
    query_count, negative_count, group_count, first_query, seed
):
    rng = np.random.default_rng(seed)
    queries = create_vectors(rng, query_count)
    items = create_vectors(rng, ITEM_COUNT)
    positive_ids = rng.integers(ITEM_COUNT, size=query_count)
    negative_ids = rng.integers(ITEM_COUNT, size=negative_count)
    expected_counts = rng.lognormal(size=ITEM_COUNT).astype("f4")

    sample = group_negatives(
        positive_ids, negative_ids, expected_counts[negative_ids], group_count, first_query
    ).to_device(SideStream(torch.device("cpu")))
    loss = compute_sampled_softmax_loss(
        queries, items[positive_ids], items[sample.ids.ravel()], sample
    ).sum()

    expected_loss = 0
    log_counts = torch.tensor(expected_counts / group_count).log()
    for group in range(group_count):
        group_queries = slice((group - first_query) % group_count, None, group_count)
        group_positive_ids = torch.tensor(positive_ids[group_queries])
        group_negative_ids = torch.tensor(negative_ids[group::group_count])
        expected_loss += reference.compute_sampled_softmax_loss(
            queries=queries[group_queries],
            positives=items[group_positive_ids],
            negatives=items[group_negative_ids],
            positive_ids=group_positive_ids,
            negative_ids=group_negative_ids,
            log_counts=log_counts[group_negative_ids],
        )

    gradients = torch.autograd.grad(loss, [queries, items])
    expected_gradients = torch.autograd.grad(expected_loss, [queries, items])
    torch.testing.assert_close(loss, expected_loss, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)
