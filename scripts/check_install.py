"""Installs the project in each way that users do, and runs it: python scripts/check_install.py [ROUTE...]

Uses this interpreter, and its torch, in a new virtual environment that is never activated and is given no nvcc or GPU.
Run it with a CPU build of torch and with a CUDA build. pip needs its index.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from _environment import ROOT, copy_checkout, environment, run

FIRST_CALL = (
    "import torch, fusedops; "
    "print(fusedops.fused_feedforward(torch.randn(2, 8, 16), torch.randn(16, 64), torch.randn(64, 16)).shape)"
)
# The parts of an installed torch that are worth linking to. pip installs its small dependencies as usual.
TORCH_PATTERNS = ("torch", "torch-*", "torchgen", "functorch", "nvidia*", "triton*", "cuda*")


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {message}")


class Machine:
    def __init__(self, scratch: Path, torch_site: Path, wheel_dir: Path | None) -> None:
        self.scratch = scratch
        self.wheel_dir = wheel_dir or scratch / "wheels"
        self.project = copy_checkout(scratch / "a clone of fusedops é")
        self.shipped = [path.relative_to(self.project) for path in self.project.glob("fusedops/**/*") if path.is_file()]
        self.empty = scratch / "empty"
        self.empty.mkdir()
        self.python = scratch / "venv/bin/python"
        run(sys.executable, "-m", "venv", scratch / "venv")
        (self.site,) = scratch.glob("venv/lib/python*/site-packages")
        for path in (path for pattern in TORCH_PATTERNS for path in torch_site.glob(pattern)):
            (self.site / path.name).symlink_to(path)
        compiler = shutil.which(os.environ.get("CXX", "c++"))
        require(compiler, "there is no C++ compiler")
        self.variables: dict[str, str | Path] = {
            "PATH": os.pathsep.join([os.path.dirname(compiler or ""), os.defpath]),
            "CUDA_HOME": self.empty,
            "CUDA_VISIBLE_DEVICES": "",
            "TORCH_CUDA_ARCH_LIST": "",
        }

    def pip(self, *arguments: str | Path) -> None:
        run(self.python, "-m", "pip", *arguments, cwd=self.project, **self.variables)

    def install(self, requirement: str | Path) -> None:
        self.pip("uninstall", "--yes", "fusedops")
        self.pip("install", "--no-compile", requirement)
        missing = [str(path) for path in self.shipped if not (self.site / path).is_file()]
        require(not missing, f"the package lacks {', '.join(missing)}")

    def run_outside(self, code: str, cache: str, *, compiler: bool = True) -> subprocess.CompletedProcess[str]:
        variables = self.variables | {"FUSEDOPS_CACHE_DIR": self.scratch / cache}
        if not compiler:
            variables |= {"PATH": self.empty, "CXX": "c++"}
        command = [str(self.python), "-c", code]
        return subprocess.run(command, cwd=self.empty, env=environment(**variables), capture_output=True, text=True)

    def first_call(self, cache: str = "cache", *, compiler: bool = True) -> None:
        """The routes that install sources put the same files in the same place, so they share one compilation."""
        compiles = compiler and not (self.scratch / cache).exists()
        process = self.run_outside(FIRST_CALL, cache, compiler=compiler)
        require(process.stdout == "torch.Size([2, 8, 16])\n", f"the first call failed:\n{process.stderr}")
        notices = process.stderr.count("fusedops: compiling feedforward")
        require(notices == compiles, f"expected {compiles:d} notices of compiling, got:\n{process.stderr}")


def plain(machine: Machine) -> None:
    """`pip install .` runs; importing it compiles nothing; without a compiler it says what to install"""
    machine.install(".")
    process = machine.run_outside("import fusedops", "untouched", compiler=False)
    require(process.returncode == 0, f"the import failed:\n{process.stderr}")
    require(not (machine.scratch / "untouched").exists(), "the import wrote to the build cache")
    process = machine.run_outside(FIRST_CALL, "no-compiler", compiler=False)
    require("Install one with" in process.stderr, f"no advice without a compiler:\n{process.stderr}")
    machine.first_call()


def git(machine: Machine) -> None:
    """`pip install git+file://...` runs"""
    repository = copy_checkout(machine.scratch / "repository")
    author = ("-c", "user.name=check", "-c", "user.email=check@localhost", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Snapshot")):
        run("git", *command, cwd=repository)
    machine.install(f"git+{repository.as_uri()}")
    machine.first_call()


def sdist(machine: Machine) -> None:
    """an sdist installs and runs"""
    machine.pip("install", "--no-compile", "build")
    run(machine.python, "-m", "build", "--sdist", "--outdir", machine.scratch, machine.project, cwd=machine.empty)
    (archive,) = machine.scratch.glob("fusedops-*.tar.gz")
    machine.install(archive)
    machine.first_call()


def root(machine: Machine) -> None:
    """it runs from the root of the checkout, whose package hides the installed one"""
    machine.install(".")
    output = run(machine.python, "-c", FIRST_CALL, cwd=ROOT, **machine.variables)
    require("torch.Size([2, 8, 16])" in output, output)


def wheel(machine: Machine) -> None:
    """a wheel built with --no-build-isolation runs with no compiler"""
    machine.pip("install", "--no-compile", "torch", "ninja", "setuptools>=70.1")
    machine.pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", machine.wheel_dir, ".")
    built = max(machine.wheel_dir.glob("fusedops-*.whl"), key=os.path.getmtime)
    require("-cp310-abi3-" in built.name, f"{built.name} is not for every Python from 3.10 on")
    with zipfile.ZipFile(built) as archive:
        print("   ", built.name, *(Path(name).name for name in archive.namelist() if name.endswith(".so")), flush=True)
    machine.install(built)
    machine.first_call("no-compiler", compiler=False)


def main() -> None:
    routes = {route.__name__: route for route in (plain, git, sdist, root, wheel)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=f"any of {', '.join(routes)}; all by default")
    parser.add_argument("--wheel-dir", type=Path, help="keep the prebuilt wheel here")
    options = parser.parse_args()
    if unknown := [name for name in options.routes if name not in routes]:
        parser.error(f"there is no route {unknown[0]!r}: choose from {', '.join(routes)}")
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        parser.error(f"{sys.executable} has no torch")
    with tempfile.TemporaryDirectory(prefix="fusedops-") as scratch:
        wheel_dir = options.wheel_dir and options.wheel_dir.absolute()
        machine = Machine(Path(scratch), Path(torch.origin).parent.parent, wheel_dir)
        for name in options.routes or routes:
            routes[name](machine)
            print(f"ok: {routes[name].__doc__}", flush=True)


if __name__ == "__main__":
    main()
