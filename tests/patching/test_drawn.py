"""Draws small modules, and holds a patched one to a stock one in results, gradients, effects and errors.

A module is the text of a feed-forward or a norm, with each part spelled in one of several ways, and with some
statements that ordinary code has besides. It is then put through a drawn series of edits and calls.
"""

import contextlib
import copy
import enum
import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.policy import outcomes

WIDTH, HIDDEN, MODULES, STEPS = 6, 10, 400, 5


class Act(enum.Enum):
    GELU, RELU = range(2)


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Rounding(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        return out + 0.25 if function in (F.linear, torch.rsqrt) else out


ACTIVATIONS = [
    "self.act(h)",
    "self.function(h)",
    "F.relu(h) if self.kind is Act.RELU else F.gelu(h)",
    "F.silu(h) if isinstance(self.act, nn.GELU) else h.relu()",
    "h.relu_()",
    "h * torch.sigmoid(h)",
    "helper(h)",
    "self.method(h)",
    "F.silu(h) * self.up(a)",
    "F.gelu(h).mul_(self.up(a))",
    "F.gelu(h, approximate='tanh' if self.config.fast else 'none')",
    "F.gelu(h.float()).to(h.dtype)",
    "F.relu(h) * SCALE",
    "F.relu(h) * self.scale",
]
DROPOUTS = ["{0}", "self.drop({0})", "F.dropout({0}, self.rate, self.training)", "F.dropout({0}, 0.2, inplace=True)"]
ENDINGS = [
    "return y",
    "return x + y",
    "y += x; return y",
    "return self.norm(x + y)",
    "return y + 0 * self.weight",
    "return y.to(x.dtype)",
    "x += y; return x",
    "return x + y - x",
]
NORMS = [
    "h = x.to(self.wide); h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)",
    "h = x / (x * x).mean(-1, keepdim=True).add(self.eps).sqrt()",
    "h = F.rms_norm(x, (x.shape[-1],), eps=self.eps)",
]
SCALES = ["return self.weight * h.to(x.dtype)", "return (h * (1 + self.weight)).type_as(x)", "return h"]
EXTRAS = [
    "self.count += 1",
    "LOG.append(type(self.fc).__name__)",
    "self.seen.append(x.shape)",
    "self.total.add_(1)",
    "x = x * 2 if x.shape[0] == 3 else x",
    "x = x * 2 if torch.is_grad_enabled() else x",
    "x = x * 2 if x.dtype == torch.float32 else x",
    "x = -x if self.function is F.gelu else x",
    "x = -x if type(self.drop) is nn.Dropout else x",
    "x = x * self.factor",
    "self.drop(x)",
    "torch.rand(1)",
    "assert self.scale == 1, 'scaled'",
    "layer = self.drop; layer.eval()",
    "x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate).contiguous()",
]
SOURCE = """
def helper(h):
    return F.gelu(h)

class Block(nn.Module):
    @property
    def factor(self):
        LOG.append("factor")
        return 1

    def method(self, h):
        return F.silu(h)

    def forward(self, x):
        {body}

    def outer(self, x):
        return F.dropout(self(x), 0.1, self.training)

class Model(nn.Module):
    def forward(self, x, run):
        return run(self.block, x)
"""


def draw_source(rng):
    if rng.random() < 0.25:
        lines = [rng.choice(NORMS), rng.choice(SCALES)]
    else:
        first, second = (rng.choices(DROPOUTS, [3, 3, 3, 1])[0] for _ in range(2))
        lines = [f"a = {rng.choice(['x', 'x', 'self.norm(x)'])}", "h = self.fc(a)", f"h = {rng.choice(ACTIVATIONS)}"]
        lines += [f"y = {second.format('self.out(' + first.format('h') + ')')}", rng.choice(ENDINGS + ENDINGS[:2] * 2)]
    if rng.random() < 0.3:
        lines.insert(0, rng.choice(EXTRAS))
    return SOURCE.format(body="\n        ".join(lines))


def build(source, dtype):
    """With classes and globals of its own, so that an edit of one side leaves the other alone."""
    names = {"torch": torch, "F": F, "nn": nn, "Act": Act, "LOG": [], "SCALE": 1}
    exec(source, names)
    torch.manual_seed(0)
    block, model = names["Block"](), names["Model"]()
    block.fc, block.up, block.out = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
    block.act, block.drop, block.norm = nn.GELU(), nn.Dropout(0.3), nn.LayerNorm(WIDTH)
    block.weight, block.total = nn.Parameter(torch.randn(WIDTH)), nn.Buffer(torch.zeros(()))
    block.config, block.function, block.kind, block.seen = types.SimpleNamespace(fast=False), F.gelu, Act.GELU, []
    block.count, block.scale, block.rate, block.eps, block.wide = (
        0,
        1,
        0.4,
        0.1,
        torch.promote_types(dtype, torch.float32),
    )
    model.block = block
    return types.SimpleNamespace(model=model.to(dtype), names=names, log=names["LOG"])


def reloaded(side):
    """As IPython's %autoreload does it: the function stays, and gets new code."""
    side.names["helper"].__code__ = (lambda h: F.relu(h)).__code__
    side.names["Block"].method.__code__ = (lambda self, h: F.gelu(h)).__code__


def hook(side):
    side.model.block.fc.register_forward_hook(lambda module, inputs, out: side.log.append("hook") or out + 1)


def shallow_copy(side):
    side.first, side.model.block = side.model.block, copy.copy(side.model.block)
    side.model.block.eps = side.model.block.rate = 0.5


def copied_dictionary(side):
    side.first, side.model.block = side.model.block, object.__new__(side.names["Block"])
    vars(side.model.block).update(vars(side.first), kind=Act.RELU, eps=0.7, training=not side.first.training)


def assign(name, value):
    return lambda side: setattr(side.model.block, name, value() if isinstance(value, types.LambdaType) else value)


EDITS = [
    *map(assign, ("kind", "function", "scale", "rate", "eps"), (Act.RELU, torch.tanh, 3, 0.0, 0.5)),
    assign("act", nn.SiLU()),
    assign("drop", nn.Identity()),
    assign("method", torch.sin),
    lambda side: setattr(side.model.block.config, "fast", True),
    lambda side: setattr(side.model.block.drop, "p", 0.6),
    lambda side: setattr(side.model.block.out, "__class__", Doubled),
    lambda side: setattr(side.model.block.out, "bias", None),
    lambda side: setattr(side.model.block.fc, "forward", side.model.block.up.forward),
    lambda side: setattr(side.names["Block"], "method", lambda self, h: h.relu()),
    lambda side: setattr(side, "model", copy.deepcopy(side.model)),
    lambda side: side.names.update(SCALE=2),
    lambda side: side.model.train(not side.model.training),
    lambda side: side.model.block.drop.train(not side.model.block.drop.training),
    lambda side: side.model.block.fc.requires_grad_(False),
    lambda side: side.model.requires_grad_(False),
    lambda side: nn.utils.parametrizations.weight_norm(side.model.block.up),
    *(reloaded, hook, shallow_copy, copied_dictionary),
    *[lambda side: None] * 8,
]


def add_in_place(block, x):
    x += block(x)
    return x


def hooked_once(reentrant):
    def run(block, x):
        with block.out.register_forward_hook(lambda *_: None):
            return checkpoint(block, x, use_reentrant=reentrant)

    return run


CALLERS = [
    *[lambda block, x: block(x)] * 5,
    lambda block, x: block(x=x).mul_(2),
    lambda block, x: block(x.mT.contiguous().mT).mT.view(len(x), -1),
    lambda block, x: block(x[..., :-1]),
    lambda block, x: block(x[:0]),
    lambda block, x: checkpoint(block.outer, x, use_reentrant=False),
    lambda block, x: checkpoint(block, x, use_reentrant=False) + hooked_once(False)(block, x),
    hooked_once(True),
    add_in_place,
]


@contextlib.contextmanager
def wrapped(side, owner, name):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        side.log.append(name)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wrapper)
        yield


CONTEXTS = [
    *[lambda side: contextlib.nullcontext()] * 9,
    lambda side: torch.no_grad(),
    lambda side: torch.autocast("cpu", torch.bfloat16),
    lambda side: Rounding(),
    lambda side: torch.device("cpu"),
    *(lambda side, name=name: wrapped(side, F, name) for name in ("linear", "dropout", "layer_norm", "relu")),
]


def observe(side, caller, context, x):
    """All that a call can show of itself. A backward pass that stock refuses may succeed, so its error is left out."""
    side.model.zero_grad()
    torch.manual_seed(1)
    x, seen = x.clone().requires_grad_(), {}
    try:
        with context(side):
            given = x * 1
            out = side.model(given, caller)
    except Exception as error:
        seen["error"] = type(error), str(error)
    else:
        seen["tensors"] = [out.detach().clone(), given.detach().clone()]
        seen["layout"] = out.dtype, out.stride() if out.numel() else None, out.requires_grad
    block = side.model.block
    seen["effects"] = list(side.log), block.count, list(block.seen), block.total.item(), block.drop.training
    seen["generator"] = hash(torch.get_rng_state().numpy().tobytes())
    if "error" not in seen and out.requires_grad:
        with contextlib.suppress(RuntimeError):
            out.backward(torch.arange(out.numel()).cos().view(out.shape).to(out.dtype))
            seen["gradients"] = [x.grad, *(parameter.grad for parameter in side.model.parameters())]
    return seen


def assert_near(got, expected, tolerance):
    """Of each tensor's norm. A gradient that is zero but for rounding is held to a share of the largest."""
    assert [each is None for each in got] == [each is None for each in expected]
    pairs = [(a.double(), b.double()) for a, b in zip(got, expected, strict=True) if b is not None]
    largest = max((b.norm() for _, b in pairs), default=0)
    assert all((a - b).norm() <= tolerance * max(b.norm(), 0.1 * largest) for a, b in pairs)


def run_drawn(seed):
    """Returns how many of its steps ended in a fused call of the block."""
    rng = random.Random(seed)
    source, dtype = draw_source(rng), rng.choice([torch.float64, torch.float64, torch.float32])
    stock, patched = build(source, dtype), build(source, dtype)
    fusedops.patch(patched.model)
    assert not patched.log and patched.model.block.count == patched.model.block.total == 0
    fused = 0
    for step in range(STEPS):
        edit, caller, context = rng.choice(EDITS), rng.choice(CALLERS), rng.choice(CONTEXTS)
        x = torch.randn(rng.choice([2, 3]), 4, WIDTH, dtype=dtype, generator=torch.Generator().manual_seed(step))
        for side in (stock, patched):
            with contextlib.suppress(RuntimeError):  # such as for a second weight norm
                edit(side)
        expected, got = (observe(side, caller, context, x) for side in (stock, patched))
        is_lowered = dtype == torch.float32 and context is CONTEXTS[10]
        tolerance = 2**-3 if is_lowered else 1e-4 if dtype == torch.float32 else 1e-10
        for what in ("tensors", "gradients"):
            if what in expected:
                assert_near(got.pop(what), expected.pop(what), tolerance)
        got.pop("gradients", None)
        assert got == expected
        last = outcomes.of(patched.model.block)
        fused += last.block_ran and not last.obstacle
        for side in (stock, patched):
            side.log.clear()
            side.model.block.count, side.model.block.seen[:] = 0, []
            side.model.block.total.zero_()
    return fused


@pytest.mark.parametrize("first", range(0, MODULES, 100))
def test_a_drawn_module_behaves_as_it_does_unpatched(first):
    fused = 0
    for seed in range(first, first + 100):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                fused += run_drawn(seed)
            except Exception as error:
                raise AssertionError(f"seed {seed}: {draw_source(random.Random(seed))}") from error
    assert fused >= 50  # or the test would pass for a patch that does nothing
