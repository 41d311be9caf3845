"""Compares a fused op with its own function in float64: values, and the gradients that are asked for."""

import torch

from benchmarks.fuse import function_of

# Of a tensor's largest value, and then of the error that eager torch makes in float32.
TOLERANCES = {
    torch.float64: (1e-9, 1e-4),
    torch.float32: (5e-4, 50),
    torch.float16: (2e-3, 50),
    torch.bfloat16: (1.6e-2, 50),
}
# Terms near 1 that cancel leave a few ulps of the dtype that they were added in, however small their sum is.
CANCELLED = {torch.float64: 1e-11, torch.float32: 4e-6, torch.float16: 4e-6, torch.bfloat16: 4e-6}


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def results(function, inputs, dtype, needs, attrs, layout=torch.clone, used=None):
    """The outputs, then a gradient for each input that `needs` one. Only the outputs in `used` are differentiated."""
    inputs = [layout(x.to(dtype) if x.is_floating_point() else x).detach() for x in inputs]
    leaves = [x.requires_grad_() for x, needed in zip(inputs, needs, strict=True) if needed and x.is_floating_point()]
    outputs = as_tuple(function(*inputs, **attrs))
    roots = [out for index, out in enumerate(outputs) if out.requires_grad and (used is None or index in used)]
    # Exact in every dtype, never zero, and the same for each function that is compared.
    upstream = [(torch.arange(out.numel()) * 7 % 11 / 4 - 1.125).to(out.dtype).view(out.shape) for out in roots]
    grads = [None] * len(leaves)
    if roots:
        grads = torch.autograd.grad(roots, leaves, list(map(layout, upstream)), allow_unused=True)
    named = {f"output {index}": out.detach() for index, out in enumerate(outputs)}
    for leaf, grad in zip(leaves, grads, strict=True):
        index = next(index for index, x in enumerate(inputs) if x is leaf)
        named[f"the gradient of input {index}"] = torch.zeros_like(leaf) if grad is None else grad
    return named


def largest(x):
    return x.abs().nan_to_num(0, 0, 0).max().item() if x.numel() else 0


def compare(
    op,
    inputs,
    dtype=torch.float64,
    needs=None,
    layout=torch.clone,
    used=None,
    signed_infinities=True,
    may_be_unread=False,
    function=None,
    **attrs,
):
    """`inputs` are rounded to `dtype` first. Without `signed_infinities`, an infinity may stand for a NaN.

    torch multiplies the zero gradient of an element that nothing reads by its slope, where the op skips it. So with
    `may_be_unread`, where torch's gradient is NaN, ours may equal the one that torch gives with the non-finite inputs
    replaced, if two different replacements agree on it.
    """
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    needs = [True] * len(inputs) if needs is None else needs

    def eager(inputs, dtype=torch.float64):
        return results(function or function_of(op), inputs, dtype, needs, attrs, used=used)

    wanted, single = eager(inputs), eager(inputs, torch.float32)
    mended = [eager([x.nan_to_num(v, v, v) for x in inputs]) for v in (0.3, -1.7) if may_be_unread]
    relative, of_eager = TOLERANCES[dtype]
    for what, got in results(op, inputs, dtype, needs, attrs, layout, used).items():
        want = wanted[what]
        assert got.shape == want.shape, what
        assert got.dtype == (dtype if want.dtype == torch.float64 else want.dtype), what
        allowed = 0
        if want.is_floating_point():
            allowed = relative * largest(want) + of_eager * largest(single[what] - want) + CANCELLED[dtype]
            got, want = got.double(), want.double().where(want.to(dtype).isfinite(), want.to(dtype).double())
            if mended and "gradient" in what:
                one, other = (each[what] for each in mended)
                is_unread = want.isnan() & got.isfinite() & one.isclose(other, 1e-12, 1e-12)
                want = torch.where(is_unread, one, want)
            if not signed_infinities:
                got, want = (x.where(x.isfinite(), torch.nan) for x in (got, want))
        torch.testing.assert_close(got, want, rtol=0, atol=allowed, equal_nan=True, msg=f"{what}: {{}}".format)


def with_gaps(x):
    return x.new_empty(*x.shape, 2)[..., 1].copy_(x)


def transposed(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def in_longer_rows(x):
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 3)[..., 1:-2].copy_(x) if x.dim() else x.clone()


def expanded(x):
    """With a stride of 0 along each dimension in which it is constant."""
    kept = x
    for dim in range(x.dim()):
        if x.numel() and (x == x.narrow(dim, 0, 1)).all():
            kept = kept.narrow(dim, 0, 1)
    return kept.clone().expand(x.shape)


LAYOUTS = [torch.clone, with_gaps, transposed, in_longer_rows, expanded]
