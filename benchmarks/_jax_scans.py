"""Three scans of examples/fuse on `jax.lax.scan`, compiled, and wrapped for torch's autograd without a copy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor


def slstm(x: Array, r: Array) -> Array:
    def step(state: tuple[Array, ...], x_t: Array) -> tuple[tuple[Array, ...], Array]:
        h, c, n, m = state
        i, f, z, o = jnp.split(x_t + h @ r, 4, axis=-1)
        kept = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(kept, i)
        i, f = jnp.exp(i - m), jnp.exp(kept - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = jax.nn.sigmoid(o) * c / n
        return (h, c, n, m), h

    return jax.lax.scan(step, (jnp.zeros((x.shape[1], r.shape[0])),) * 4, x)[1]


def delta_rule(q: Array, k: Array, v: Array, beta: Array) -> Array:
    def step(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q_t, k_t, v_t, beta_t = inputs
        error = v_t - jnp.einsum("bk,bkv->bv", k_t, state)
        state = state + k_t[:, :, None] * (beta_t[:, None] * error)[:, None, :]
        return state, jnp.einsum("bk,bkv->bv", q_t, state)

    return jax.lax.scan(step, jnp.zeros((*q.shape[1:], v.shape[2])), (q, k, v, beta))[1]


def crf(emissions: Array, transitions: Array, start: Array) -> Array:
    def step(alpha: Array, emission: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(alpha[:, :, None] + transitions, axis=1) + emission, None

    return jax.nn.logsumexp(jax.lax.scan(step, start + emissions[0], emissions[1:])[0], axis=-1)


@functools.cache
def _forward(name: str) -> Callable[..., Any]:
    return jax.jit(functools.partial(jax.vjp, globals()[name]))


_backward = jax.jit(lambda pull_back, grad: pull_back(grad))


def _to_jax(x: Tensor) -> Array:
    return jnp.from_dlpack(x.detach().contiguous())


def _to_torch(x: Array) -> Tensor:
    return torch.from_dlpack(x.block_until_ready())


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, *inputs: Tensor) -> Tensor:
        out, ctx.pull_back = _forward(name)(*map(_to_jax, inputs))
        return _to_torch(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(_to_torch, _backward(ctx.pull_back, _to_jax(grad)))


call = _Scan.apply
