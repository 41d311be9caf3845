"""Ops of plugins/features.cpp, with the same declarations, and kernels in Python."""

import functools
import types

import torch

import fusedops


def cube(x):
    return torch.from_numpy(x.numpy() ** 3).clone() if x.dim() else x**3


def cube_grad(x, grad_out):
    return 3 * x * x * grad_out


def cube_double_grad(x, grad_out, grad_grad_x):
    return 6 * x * grad_out * grad_grad_x, cube_grad(x, grad_grad_x)


def linear_grad(x, weight, grad_out, needs):
    rows = grad_out.reshape(-1, weight.shape[1])
    return grad_out @ weight.T if needs[0] else None, x.reshape(-1, len(weight)).T @ rows, rows.sum(0)


def products(xs, weights):
    return [x * weight for x, weight in zip(xs, weights or [2] * len(xs), strict=True)]


def double_all(xs, y, z):
    for index, x in enumerate(xs):
        xs[index] = x.mul_(2) if index else 2 * x
    if y is not None:
        y.mul_(2)
    return z**3


def shaped(x, y, index, mask, total, times):
    return total.new_zeros(times * len(index) + 1, *x.shape[1:-1], (y.shape[-1] + 1) // 2)


def keywords(inputs, outputs, cpu, **others):
    return {"inputs": inputs.split("; "), "outputs": outputs.split("; "), "cpu": cpu, **others}


CUBE_GRAD = keywords("x; Grad(out)", "Grad(x)", cube_grad)
DECLARATIONS = {
    "cube": keywords(
        "x",
        "out",
        cube,
        grad=CUBE_GRAD,
        double_grad=keywords("x; Grad(out); Grad(Grad(x))", "Grad(x); Grad(Grad(out))", cube_double_grad),
    ),
    "kernel_and_rule": keywords("x: [...]", "out: [...]", cube, batched=True, grad=CUBE_GRAD),
    "add": keywords("x; y", "out", torch.add),
    "linear": keywords(
        "x: [..., K]; weight: [K, N]; Optional(bias: [N])",
        "out: [..., N]",
        lambda x, weight, bias: x @ weight + (0 if bias is None else bias),
        batched=True,
        autocast="lower",
        grad=keywords("x; weight; Grad(out)", "Grad(x); Grad(weight); Grad(Optional(bias))", linear_grad),
    ),
    "sine": keywords(
        "x",
        "out; Saved(slope)",
        lambda x, needs: (x.sin(), x.cos() if needs[1] else None),
        grad=keywords("slope; Grad(out)", "Grad(x)", torch.mul),
    ),
    "sin_cos": keywords(
        "x",
        "sin; cos",
        lambda x: (x.sin(), x.cos()),
        grad=keywords("sin; cos; Grad(sin); Grad(cos)", "Grad(x)", lambda sin, cos, a, b: cos * a - sin * b),
    ),
    "products": keywords(
        "Vec(xs); Optional(Vec(weights))",
        "Vec(outs)",
        products,
        grad=keywords(
            "Vec(xs); Optional(Vec(weights)); Vec(Grad(outs))",
            "Grad(Vec(xs)); Optional(Grad(Vec(weights)))",
            lambda xs, weights, grads: (products(grads, weights), products(grads, xs)),
        ),
    ),
    "products_by_rule": keywords("Vec(xs); Optional(Vec(weights))", "Vec(outs)", products),
    "host_scale": keywords(
        "x: [...]; Host(factor: float64[])",
        "out",
        torch.mul,
        autocast="float32",
        grad=keywords("x; Host(factor); Grad(out)", "Grad(x); Grad(factor)", lambda x, f, g: (g * f, (g * x).sum())),
    ),
    "maybe": keywords(
        "Optional(y: [M]); x: [...]",
        "out: [...]; Optional(extra: [M])",
        lambda y, x: (x**3, None if y is None else y**3),
        grad=keywords(
            "Optional(y); x; Grad(out); Optional(Grad(extra))",
            "Optional(Grad(y)); Grad(x)",
            lambda y, x, g, extra: (None if y is None else cube_grad(y, extra), cube_grad(x, g)),
        ),
    ),
    "cube_": keywords(
        "x",
        "out",
        lambda x: x.pow_(3),
        inplace={"x": "out"},
        grad=keywords("x; Grad(out)", "Grad(x)", lambda x, g: g.mul_(3 * x * x), inplace={"Grad(out)": "Grad(x)"}),
    ),
    "double_all_": keywords(
        "Vec(xs); Optional(y); z: [...]",
        "Vec(new_xs); Optional(new_y); cubed: [...]",
        double_all,
        inplace={"xs": "new_xs", "y": "new_y"},
        grad=keywords(
            "z; Grad(Vec(new_xs)); Optional(Grad(new_y)); Grad(cubed)",
            "Grad(Vec(xs)); Optional(Grad(y)); Grad(z)",
            lambda z, xs, y, cubed: (products(xs, None), None if y is None else 2 * y, cube_grad(z, cubed)),
        ),
    ),
    "shaped": keywords(
        "x: [3, ..., 2*N]; y: [..., N]; index: int64[M]; mask: any[M - 1]; total: acc[]",
        "out: acc[times*M + 1, ..., (N + 1) // 2]",
        shaped,
        attrs=["times: int64_t = 2"],
    ),
    "breaks_declared": keywords("x: [N]", "out: [N]", lambda x: x[:1]),
    "breaks_default": keywords("x", "out", lambda x: x[:1]),
    "strides": keywords("x: [A, B]", "out: [2]", lambda x: x.new_tensor(x.stride())),
    "own_strides": keywords("x: [A, B]", "out: [2]", lambda x: x.new_tensor(x.stride()), strided=True),
    "aliases": keywords("x: [A, B]", "same: [A, B]; turned: [B, A]", lambda x: (torch.from_dlpack(x), (x**3).T)),
}


@functools.cache
def python_ops():
    ops = types.SimpleNamespace(
        **{name: fusedops.define(f"fusedops_python::{name}", **each) for name, each in DECLARATIONS.items()}
    )
    ops.kernel_and_rule.set_grad(cube_grad)
    ops.products_by_rule.set_grad(
        lambda xs, weights, grad_outs: (products(grad_outs, weights), products(grad_outs, xs))
    )
    ops.add.set_grad(fusedops.composite.add_grad)
    ops.add.set_formula(lambda x, y: x + y)
    return ops
