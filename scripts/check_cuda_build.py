"""Checks the CUDA code as far as that can be done without a GPU: python scripts/check_cuda_build.py

nvcc compiles every .cu file and the examples' Maps and Scans once for each architecture, with warnings as errors, and
ptxas reports each kernel's registers and spills. Each operator's CUDA library and a user's plugin are built as they
would be for a user, linked and loaded. That needs a CUDA build of torch; --compile-only does not.
"""

import argparse
import dataclasses
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import fusedops  # noqa: E402
from fusedops.build import BuildError, backends, cache, cuda, cuda_pass, gpus, parts  # noqa: E402
from fusedops.cli import new  # noqa: E402
from fusedops.ops import _builtin, _sources  # noqa: E402

ARCHITECTURES = "7.5;8.0;9.0;10.0;12.0"
SOURCE_FOLDERS = ("csrc", "fusedops/src", "examples", "tests")
STRICT_FLAGS = ("--Werror=all-warnings", "-Xcompiler=-Wall,-Werror,-Wno-unknown-pragmas", "-Xptxas=-v")
# CUDA's sinf and cosf reserve this much, and touch it only to reduce a huge argument.
SINE_STACK_BYTES = 32
PTXAS_REPORT = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    r".*?Used (\d+) registers",
    re.DOTALL,
)


@dataclasses.dataclass(frozen=True, order=True)
class Usage:
    kernel: str
    architecture: str
    stack_bytes: int
    spilled_bytes: int
    registers: int

    @property
    def is_slowed(self) -> bool:
        """Local memory is far slower than registers. The float64 kernels are there to be exact, not fast."""
        unused = SINE_STACK_BYTES if "snake_function" in self.kernel else 0
        return (self.stack_bytes > unused or self.spilled_bytes > 0) and "double" not in self.kernel


def read_usage(log: str) -> list[Usage]:
    """Of the built-in kernels."""
    reports = [report for report in PTXAS_REPORT.findall(log) if report[0].startswith("_ZN8fusedops")]
    symbols = "\n".join(report[0] for report in reports)
    names = subprocess.run(["c++filt", "-p"], input=symbols, capture_output=True, text=True, check=True).stdout
    short_names = re.sub(r"fusedops::|\(anonymous namespace\)::", "", names).splitlines()
    return sorted(
        Usage(name, report[1], *map(int, report[2:])) for name, report in zip(short_names, reports, strict=True)
    )


def shared_ptx(capability: int) -> int:
    """The kernels change only at 8.0 and 10.0, so ptxas can start from one PTX for several architectures."""
    return 100 if capability >= 100 else min(capability, 80)


def strict_backend(quick: bool) -> backends.Backend:
    cflags, cuda_cflags = backends.CUDA.cflags, (*backends.CUDA.cuda_cflags, *STRICT_FLAGS)
    if quick:
        targets = [target.capability for target in gpus.targets()]
        cflags += ("-O0",)
        cuda_cflags += (
            *(f"-gencode=arch=compute_{shared_ptx(each)},code=sm_{each}" for each in targets),
            "-Xcompiler=-O0",
        )
    return backends.Backend("strict", "cuda", cflags, cuda_cflags)


def compile_alone(backend: backends.Backend, source: Path, output: Path) -> Path:
    command = [cuda.find_nvcc(), "--expt-relaxed-constexpr", "-Xcompiler=-fPIC", f"-I{_sources.CSRC}"]
    recipe = backend.recipe("check", (source,))
    if source.suffix == ".cpp":
        recipe = cuda_pass.recipe_for(dataclasses.replace(recipe, cuda_pass=(source,)))
    command += [*recipe.nvcc_flags(), "-isystem", Path(torch.__file__).parent / "include"]
    run = subprocess.run([*command, "-x", "cu", "-c", source, "-o", output], capture_output=True, text=True)
    if run.returncode != 0:
        raise BuildError(f"{source} failed to compile:\n{run.stderr}")
    print(run.stderr, flush=True)
    return output


def load_operator(name: str, backend: backends.Backend) -> None:
    cache.build(_sources.recipe_for(name, backend), verbose=True)
    _builtin.select_backend(backend)
    _builtin._builtins[name].provide(torch.device("cuda"))


def load_users_plugin(folder: Path, backend: backends.Backend) -> None:
    """The one that `python -m fusedops new --language cpp` writes."""
    new.run(folder, "cpp")
    sources = [*folder.rglob("*.cpp"), *folder.rglob("*.cu")]
    ops = fusedops.load("swish", sources, extra_cflags=backend.cflags, extra_cuda_cflags=backend.cuda_cflags)
    if not any(kernel.device == "cuda" for kernel in ops.swish.meta.kernels):
        raise BuildError("the plugin was loaded without its CUDA kernel")


@contextmanager
def output_to(path: Path) -> Iterator[None]:
    """The compilers write straight to the process's standard output."""
    saved = os.dup(1)
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)


def maps_and_scans(quick: bool) -> list[Path]:
    paths = sorted((ROOT / "examples" / "plugins").glob("*.cpp"))
    paths = [path for path in paths if "<fusedops/elementwise.h>" in path.read_text()]
    # The plugin that `new` writes is a Map already.
    return [path for path in paths if path.stem == "selective_scan" or not quick]


def build_everything(
    work: Path, operators: list[str], examples: list[Path], backend: backends.Backend, link: bool
) -> None:
    everything = {path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.cu")}
    owners = {path: path.parent.name for path in _sources.CSRC.glob("cuda/*/*.cu")}
    sources = {path for path in everything if path not in owners or owners[path] in operators}
    linked = {*owners, *parts.SOURCE_DIR.glob("*/*.cu")} if link else set()
    alone = sorted(sources - linked) + examples
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outputs = [work / f"{index}.o" for index in range(len(alone))]
        list(pool.map(functools.partial(compile_alone, backend), alone, outputs))
    if link:
        for name in operators:
            load_operator(name, backend)
        load_users_plugin(work / "swish", backend)


def main() -> int:
    everyone = sorted({path.parent.name for path in _sources.CSRC.glob("cuda/*/*.cu")})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", default=everyone, help=f"any of {', '.join(everyone)}; all by default")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="as in TORCH_CUDA_ARCH_LIST (%(default)s)")
    parser.add_argument("--compile-only", action="store_true", help="link and load nothing")
    parser.add_argument("--quick", action="store_true", help="share PTX, skip most examples, optimise no host code")
    options = parser.parse_args()
    if unknown := set(options.operators) - set(everyone):
        parser.error(f"there are no CUDA kernels for {', '.join(unknown)}")
    if torch.version.cuda is None and not options.compile_only:
        parser.error(f"torch {torch.__version__} has no CUDA to link against: install one that has, or --compile-only")

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        os.environ.update(TORCH_CUDA_ARCH_LIST=options.architectures, FUSEDOPS_CACHE_DIR=folder)
        try:
            with output_to(log):
                examples, backend = maps_and_scans(options.quick), strict_backend(options.quick)
                build_everything(Path(folder), options.operators, examples, backend, not options.compile_only)
        except BuildError as error:
            noise = ("ptxas info", "    ", "[")
            print(
                *(line for line in log.read_text().splitlines() if line and not line.startswith(noise)), error, sep="\n"
            )
            return 1
        usages = read_usage(log.read_text())

    print(f"{'registers':>9} {'stack':>6} {'spilled':>7}  {'for':<6} kernel")
    for usage in usages:
        columns = f"{usage.registers:9} {usage.stack_bytes:6} {usage.spilled_bytes:7}  {usage.architecture:<6}"
        print(f"{columns} {usage.kernel}{'  <- uses local memory' * usage.is_slowed}")
    if not options.compile_only:
        print(f"Linked and loaded with torch {torch.__version__}: {', '.join(options.operators)} and a user's plugin.")
    return 1 if not usages or any(usage.is_slowed for usage in usages) else 0


if __name__ == "__main__":
    sys.exit(main())
