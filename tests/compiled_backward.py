"""The ways to compile a backward pass whose forward ran eagerly. Each gives the gradients of a scalar."""

import torch
from torch._dynamo import compiled_autograd


def by_compiled_autograd(loss, inputs, *, fullgraph=True):
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=fullgraph)):
        return torch.autograd.grad(loss, inputs)


def from_a_compiled_function(loss, inputs):
    for tensor in inputs:
        tensor.grad = None
    torch.compile(lambda: loss.backward(), backend="aot_eager")()
    return tuple(tensor.grad for tensor in inputs)
