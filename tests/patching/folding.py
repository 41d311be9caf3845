"""Attention with OpenFold's class names and calling conventions, since the tests do not install it."""

import torch
import torch.nn.functional as F
from torch import nn

PRIMITIVES = "openfold.model.primitives"


def named(module_name, cls):
    """Gives a class the full name of one from a library that the tests do not install."""
    cls.__module__, cls.__qualname__ = module_name, cls.__name__
    for function in filter(callable, vars(cls).values()):
        function.__module__ = module_name
    return cls


class Linear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


def softmax_attention(q, k, v, biases):
    scores = torch.einsum("...hqc,...hkc->...hqk", q, k)
    for bias in biases:
        scores = scores + bias
    return torch.einsum("...hqk,...hkc->...qhc", scores.softmax(-1).to(v.dtype), v)


class Attention(nn.Module):
    def __init__(self, c_q, c_k, c_v, c_hidden, no_heads):
        super().__init__()
        self.c_hidden, self.no_heads = c_hidden, no_heads
        width = c_hidden * no_heads
        self.linear_q, self.linear_k, self.linear_v = (Linear(size, width, bias=False) for size in (c_q, c_k, c_v))
        self.linear_o, self.linear_g, self.sigmoid = Linear(width, c_q), Linear(c_q, width), nn.Sigmoid()

    def _prep_qkv(self, q_x, kv_x, apply_scale=True):
        projected = self.linear_q(q_x), self.linear_k(kv_x), self.linear_v(kv_x)
        q, k, v = (x.unflatten(-1, (self.no_heads, self.c_hidden)).transpose(-2, -3) for x in projected)
        return q * (self.c_hidden**-0.5 if apply_scale else 1), k, v

    def _wrap_up(self, o, q_x):
        return self.linear_o(o.flatten(-2) * self.sigmoid(self.linear_g(q_x)))

    def forward(self, q_x, kv_x, biases=None, use_flash=False, flash_mask=None, **kernels):
        if use_flash and flash_mask is not None:
            biases = [flash_mask.log()[..., None, None, :]]
        return self._wrap_up(softmax_attention(*self._prep_qkv(q_x, kv_x), biases or ()), q_x)


named(PRIMITIVES, Linear)
named(PRIMITIVES, Attention)
