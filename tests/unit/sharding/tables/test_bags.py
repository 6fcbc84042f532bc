"""Concatenation of bags of row addresses."""

import torch

from shardvec.sharding.tables.bags import Bags, concatenate_bags


def test_concatenation_fills_in_what_only_some_parts_have():
    single_ids = Bags(torch.tensor([7, 8]), is_trained=torch.tensor([False, True]))
    lists = Bags(torch.tensor([1, 2, 3]), torch.tensor([0, 0, 3]), torch.tensor([0.5, 2, 4]))
    bags = concatenate_bags([single_ids, lists])
    assert bags.addresses.tolist() == [7, 8, 1, 2, 3]
    assert bags.offsets.tolist() == [0, 1, 2, 2, 5]
    assert bags.weights.tolist() == [1, 1, 0.5, 2, 4]
    assert bags.is_trained.tolist() == [False, True, True, True, True]
    assert bags.inverse_counts is None
