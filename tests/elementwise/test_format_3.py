"""Plugins of format 3, and the programs stored with them, keep the meaning that their declarations had."""

import io

import pytest
import torch

import fusedops

SOURCE = """#include <fusedops/elementwise.h>
using fusedops::Final, fusedops::Initial, fusedops::Optional;
FUSEDOPS_FUNCTION(step, auto h, auto x) { return h + x; }
FUSEDOPS_OP(total).Inputs({"x: [T, C]", Optional(Initial("h"))}).States({"h: [C]"})
    .Outputs({Final("h")}).Scan<step>("T");
FUSEDOPS_OP(cases).Inputs({"h: [C]", "x: [c]"}).Outputs({"out: [C]"}).Map<step>();"""


def built():
    return fusedops.load_inline("elementwise_stored", SOURCE, extra_cflags=["-O0"], only=["total"])


@pytest.fixture
def old(tmp_path):
    """Today's kernels under the old marker. The release guard has the real thing."""
    path = tmp_path / "old.so"
    path.write_bytes(built().path.read_bytes().replace(b"plugin-format=4;", b"plugin-format=3;"))
    return fusedops.load_library(path)


class Projected(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x):
        h = self.ops.total(x)
        return h, h.to(x.dtype) @ x.T


def stored(ops, x, decompose):
    program, file = torch.export.export(Projected(ops), (x,)), io.BytesIO()
    torch.export.save(program.run_decompositions() if decompose else program, file)
    return file


def test_an_old_plugin_gives_what_it_gave(old):
    assert old.total(torch.ones(3, 2, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert old.cases(torch.zeros(2), torch.ones(3)).tolist() == [3, 3]


@pytest.mark.parametrize("decompose", [False, True])
def test_a_program_keeps_its_dtypes_when_the_plugin_is_built_again(old, decompose):
    x = torch.randn(3, 2, dtype=torch.bfloat16, requires_grad=True)

    def results(module):
        outputs = module(x)
        return outputs, torch.autograd.grad(sum(each.square().sum() for each in outputs), x)

    programs = [(stored(old, x, decompose), results(Projected(old)))]
    new = built()
    programs.append((stored(new, x, decompose), results(Projected(new))))
    assert [outputs[0].dtype for _, (outputs, _) in programs] == [torch.bfloat16, torch.float32]
    for file, expected in programs:
        torch.testing.assert_close(results(torch.export.load(file).module()), expected, rtol=0, atol=0)
