"""What `fuse` cannot compile is a DeclarationError that gives the user's line, before any compiler runs."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import fusedops

WEIGHT = torch.ones(3)
ROWS = "x: [R, C], y: [C] -> [R, C]"


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


def define(signature, body, parameters="x, y"):
    """The body starts on line 2 of a file that does not exist."""
    namespace = {"torch": torch, "F": F, "math": math, "fusedops": fusedops, "WEIGHT": WEIGHT}
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    exec(compile(f"def mine({parameters}):\n{lines}", "cell.py", "exec"), namespace)
    with pytest.raises(fusedops.DeclarationError) as caught:
        fusedops.fuse(signature)(namespace["mine"])
    return caught.value


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("x = x.sort(-1).values", "sort"),
        ("x = torch.fft.fft(x)", "fft"),
        ("x = x.reshape(-1)", "reshape"),
        ("x = x.gather(1, x.long())", "gather"),
        ("x = x[x > 0]", "index"),
        ("x = x[:, ::2]", "slice|step"),
        ("x.add_(1)", "in.place"),
        ("x[0] = 1", "in.place"),
        ("x = F.relu(x, inplace=True)", "inplace"),
        ("x = x if x.sum() > 0 else -x", "where"),
        ("x = x * x.sum().item()", "item"),
        ("x = x * float(y[0])", "number|float"),
        ("x = x * math.exp(y[0])", "number|float"),
        ("x = x if x.shape[0] > 4 else -x", "size"),
        ("x = sum(x[i] for i in range(x.shape[0]))", "scan"),
        ("x = x * WEIGHT", "captur|input"),
        ("x = x + torch.randn_like(x)", "randn_like"),
        ("x = F.dropout(x, 0.5)", "dropout"),
        ("x = x.T + y", "R.*C|C.*R"),
        ("x = x @ x", "R.*C|C.*R"),
        ("x = x.sum(2)", "dim"),
        ("x, _ = x.chunk(2, -1)", "C"),
        ("x = x.numpy()", "numpy"),
        ("x = x * 1j", "complex"),
        ("x = torch.add(x, y, out=x)", "out"),
        ("x = fusedops.scan(lambda h, row: (h.sum(), h), y, x)[1]", "carry"),
        ("x = fusedops.scan(lambda h, row: h + row, y, x)[1]", "carry"),
        ("x = fusedops.scan(lambda h, rows: (h, h), y, (x, y))[1]", "R.*C|C.*R"),
        ("x = fusedops.scan(lambda h, r: (h, fusedops.scan(lambda a, b: (a, b), r[0], r)[1]), y, x)[1]", "scan"),
    ],
)
def test_the_error_names_the_line(line, says):
    error = define(ROWS, f"x = x + y\n{line}\nreturn x")
    assert (error.file, error.line) == ("cell.py", 3)
    assert "cell.py:3" in str(error)
    with pytest.raises(fusedops.DeclarationError, match=f"(?i){says}"):
        raise error


def test_a_mistake_in_a_helper_names_the_helpers_line():
    error = define(ROWS, "def helper(x):\n    return x.sort().values\nreturn helper(x)")
    assert (error.file, error.line) == ("cell.py", 3)


def test_a_mistake_on_the_other_side_of_a_flag_is_found():
    error = define(ROWS, "if odd:\n    return x.sort().values\nreturn x", "x, y, *, odd: bool = False")
    assert error.line == 3


def test_a_branch_on_a_number_attribute_is_refused():
    assert define(ROWS, "return x if power > 1 else -x", "x, y, *, power: float = 2.0").line == 2


@pytest.mark.parametrize(
    ("signature", "body", "parameters", "says"),
    [
        (ROWS, "return x.T", "x, y", r"\[C, R\]"),
        (ROWS, "return x.sum(-1)", "x, y", r"\[R\]"),
        (ROWS, "return x > y", "x, y", "bool"),
        (ROWS, "return x, x", "x, y", "declares 1"),
        (ROWS, "return None", "x, y", "None"),
        (ROWS, "return x", "x", "y"),
        (ROWS, "return x", "y, x", "x, y"),
        (ROWS, "return x", "x, y, scale=1.0", "scale"),
        (ROWS, "return x", "x, y, *, scale=1.0", "scale"),
        (ROWS, "return x", "x, y, *, mode: str = 'a'", "mode"),
        ("x: [R, C], y: [C]", "return x", "x, y", "->"),
        ("x: [R, C], y: [C -> [R, C]", "return x", "x, y", r"\]"),
        ("x: [R, C], y: [C] -> [R, K]", "return x", "x, y", "K"),
        ('x: [R, C], y: [C]"); abort(); // -> [R, C]', "return x", "x, y", "abort"),
    ],
)
def test_a_wrong_declaration(signature, body, parameters, says):
    error = define(signature, body, parameters)
    assert error.file in ("cell.py", __file__)
    with pytest.raises(fusedops.DeclarationError, match=says):
        raise error


@pytest.mark.parametrize("grad_mode", [contextlib.nullcontext, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("forward_of", [torch.round, lambda x: x])
def test_an_autograd_function_is_refused(forward_of, grad_mode):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            with grad_mode():
                return forward_of(x)

        @staticmethod
        def backward(context, gradient):
            return -gradient

    with pytest.raises(fusedops.DeclarationError, match=r"autograd\.Function"):
        fusedops.fuse("x: [N] -> [N]")(lambda x: Reversed.apply(x) * 2)
