"""Races fusedops' operators against their peers, interleaved in one process, and checks that the results agree."""

import argparse
import os
from pathlib import Path

# What holds ATen, MKL and oneDNN to each of our instruction sets.
TORCH_ISA_VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
TORCH_ISA = {
    "avx512": ("avx512", "AVX512_E1", "AVX512_CORE_BF16"),
    "avx2": ("avx2", "AVX2", "AVX2"),
    "baseline": ("default", "SSE4_2", "SSE41"),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help="starts of names, such as ffn or '*-dense' (default: all)")
    add("--peers", nargs="*", metavar="NAME", help="some of: eager compiled ort sdpa floor ... (default: all)")
    add("--dtype", nargs="+", choices=["float64", "float32", "bfloat16", "float16"], help="default: the workload's")
    add("--threads", nargs="+", type=int, metavar="N", help="default: 2")
    add("--isa", choices=TORCH_ISA, help="hold fusedops and torch to an instruction set; leaves out ONNX Runtime")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--rounds", type=int, metavar="N", help="0 only builds, warms torch.compile's cache and checks (default: 5)")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups, as .svg or .png")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--sweep", action="store_true", help="random shapes against eager: float32 and bfloat16, 1 and 2 threads")
    mode("--growth", action="store_true", help="check that time and memory grow no faster than the work")
    add("--shapes", type=int, default=30, metavar="N", help="shapes per operator in the sweep (default: 30)")
    add("--seed", type=int, default=0, help="of the sweep's shapes")

    options = parser.parse_args()
    if options.sweep:
        options.dtype = options.dtype or ["float32", "bfloat16"]
    options.threads = options.threads or ([1, 2] if options.sweep and options.device == "cpu" else [2])
    if options.rounds is None:
        options.rounds = 3 if options.sweep or options.growth else 5
    if options.rounds < 0 or min(options.threads) < 1:
        parser.error("--rounds must be at least 0, and --threads at least 1")
    return options


def main() -> None:
    options = parse_options()
    if options.isa:
        os.environ.update(zip(TORCH_ISA_VARIABLES, TORCH_ISA[options.isa], strict=True), FUSEDOPS_CPU_ISA=options.isa)
    from benchmarks.harness.commands import run  # torch reads those variables when it is imported

    run(options)


if __name__ == "__main__":
    main()
