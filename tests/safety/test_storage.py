"""Sharding and offloading free a tensor's storage, and leave its shape."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.safety.valid_calls import KERNEL_OPS, valid_calls
from tests.sdk.libraries import features
from tests.sdk.storage_faults import CHECKS, freed, refused, shrunk


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_every_tensor_of_a_built_in(name, device):
    op = KERNEL_OPS[name]
    for arguments in valid_calls(op, device):
        leaves, structure = tree_flatten(arguments)
        for index, leaf in enumerate(leaves):
            for spoil in (freed, shrunk) if torch.is_tensor(leaf) and leaf.numel() else ():
                spoiled = [*leaves[:index], spoil(leaf.detach().clone()), *leaves[index + 1 :]]
                with refused(r"[\w()]+"):
                    op(*tree_unflatten(spoiled, structure))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_plugin(check):
    check(features())
