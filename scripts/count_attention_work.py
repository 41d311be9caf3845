"""Counts what attention's CUDA kernels do, on the emulator: python scripts/count_attention_work.py

These are counts and not times. They leave out the projections, which are torch's. Needs the extra `test`, and no GPU.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fusedops.ops._builtin import _builtins, select_backend
from fusedops.ops.gate_attention import gate_attention
from tests.emulator import EMULATED, counted

ROWS, HEADS, WIDTH = 8, 2, 16
COLUMNS = ("mma", "requests", "transactions", "conflicts")


def count(title: str, length: int, head_width: int, extra_bias: torch.dtype | None) -> None:
    """Gated bfloat16 attention, with a padding mask and a pair bias that gets a gradient."""

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape).bfloat16().requires_grad_()

    arguments = {f"{name}_weight": randn(HEADS * head_width, WIDTH) for name in ("query", "key", "value", "gate")}
    biases = [randn(ROWS, 1, 1, length).detach(), randn(HEADS, length, length)]
    if extra_bias is not None:
        biases.append(torch.ones(length, length, dtype=extra_bias))
    arguments |= {"query": randn(ROWS, length, WIDTH), "key": None, "out_weight": randn(WIDTH, HEADS * head_width)}
    with counted() as forward:
        out = gate_attention(**arguments, score_biases=biases, num_heads=HEADS)
    with counted() as backward:
        out.backward(out.detach())
    for name, launches in (("forward", forward), ("backward", backward)):
        totals = (f"{sum(launch[column] for launch in launches):,}" for column in COLUMNS)
        most_shared = max(launch["shared_bytes"] for launch in launches)
        print("", title, name, *totals, f"{most_shared / 1024:.1f} |", sep=" | ")


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    select_backend(EMULATED)
    _builtins["gate_attention"].provide(torch.device("cpu"))  # so that the proof is not counted
    print(f"{ROWS} rows and {HEADS} heads\n\n | Case | Pass |", *(f"{column} |" for column in COLUMNS), "shared KiB |")
    print(" |---" * (len(COLUMNS) + 3) + "|")
    count("256 keys, C 32", 256, 32, None)
    count("255 keys", 255, 32, None)
    count("A second pair bias", 256, 32, torch.bfloat16)
    count("A boolean [R, K] mask", 256, 32, torch.bool)
    count("C 64", 256, 64, None)


if __name__ == "__main__":
    main()
