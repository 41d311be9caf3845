"""The Maps and Scans of examples/plugins."""

import functools

import pytest
import torch

import fusedops
from benchmarks.harness.memory import peak_bytes
from benchmarks.plugins import BY_FILE, EXAMPLES

NAMES = ("snake", "lif", "selective_scan", "huber_loss", "kernel_density", "biquad")
SIZES = {"R": 9, "C": 3, "T": 37, "B": 2, "D": 5, "N": 16, "I": 21, "J": 13}


@functools.cache
def examples():
    """As one source, since the headers take most of a build."""
    files = "".join(f'namespace {name}_file {{\n#include "{EXAMPLES / name}.cpp"\n}}\n' for name in NAMES)
    return fusedops.load_inline(
        "elementwise_examples", f"#include <fusedops/elementwise.h>\n{files}", extra_cflags=["-O0"]
    )


def inputs_of(name, dtype=torch.float64, **sizes):
    shapes = [([(SIZES | sizes)[dim] for dim in dims], span) for dims, *span in BY_FILE[name].inputs]
    return [torch.empty(shape, dtype=dtype).uniform_(*span).requires_grad_() for shape, span in shapes]


@pytest.mark.parametrize("name", NAMES)
def test_matches_plain_torch(name):
    inputs = inputs_of(name, torch.float32)
    ours, theirs = getattr(examples(), name)(*inputs), BY_FILE[name].eager(*inputs)
    ours = ours[0] if name == "biquad" else ours
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (ours, theirs)))


def test_the_filter_streams():
    x, *coefficients = inputs_of("biquad")
    states, chunks = (), []
    for chunk in x.split(10, 1):
        y, *states = examples().biquad(chunk, *coefficients, *states)
        chunks.append(y)
    torch.testing.assert_close(torch.cat(chunks, 1), BY_FILE["biquad"].eager(x, *coefficients))


def test_no_tensor_holds_all_pairs():
    inputs = inputs_of("kernel_density", I=300, J=300)
    assert peak_bytes(lambda: examples().kernel_density(*inputs).sum().backward(), torch.device("cpu")) < 300 * 300


def test_the_selective_scan_is_mambas():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=8, hidden_size=12, state_size=16, num_hidden_layers=1)
    mixer = transformers.MambaModel(config).layers[0].mixer
    seen = {}
    for name in ("in_proj", "x_proj", "out_proj"):
        getattr(mixer, name).register_forward_hook(lambda _, args, out, name=name: seen.update({name: (args[0], out)}))
    mixer(torch.randn(2, 29, 12))

    (u, projected), gate, theirs = seen["x_proj"], seen["in_proj"][1].chunk(2, -1)[1], seen["out_proj"][0]
    step, b, c = projected.split([config.time_step_rank, 16, 16], -1)
    y = examples().selective_scan(u, torch.nn.functional.softplus(mixer.dt_proj(step)), -mixer.A_log.exp(), b, c)
    ours = (y + u * mixer.D) * torch.nn.functional.silu(gate)
    parameters = [mixer.A_log, mixer.dt_proj.bias, mixer.x_proj.weight, mixer.in_proj.weight]
    gradients = [torch.autograd.grad(out.square().sum(), parameters, retain_graph=True) for out in (ours, theirs)]
    # The gradients that only the scan gives are tiny at first, so each is judged by its own size.
    for got, want in zip((ours, *gradients[0]), (theirs, *gradients[1]), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * want.abs().max().item())
