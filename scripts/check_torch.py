"""Runs the test suite against a named torch: python scripts/check_torch.py VERSION [OPTIONS] [-- PYTEST ARGUMENTS]

Installs that torch and the project into a virtual environment, and tests the installed package, not the checkout. With
--wheel, the CPU kernels must be the wheel's prebuilt ones. To make such a wheel:

    pip wheel --no-build-isolation --no-deps --wheel-dir dist .
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from _environment import copy_checkout, environment, run

DESCRIBE = """
import platform, torch, fusedops
print(f"torch {torch.__version__}, Python {platform.python_version()}, fusedops in {fusedops.__path__[0]}")
"""
REQUIRE_PREBUILT = """
from fusedops.build import backends
from fusedops.ops import _sources
for name in _sources.operator_names():
    for backend in backends.runnable_cpu_backends():
        if _sources.find_prebuilt(name, backend) is None:
            raise SystemExit(f"The wheel has no prebuilt {name} for {backend.name}.")
"""


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version", help="such as 2.11 (its last patch release) or 2.14.1, or `newest`")
    parser.add_argument("--wheel", type=Path, help="install this, and not the checkout")
    parser.add_argument("--venv", type=Path, help="keep the environment here, and reuse it; by default it is temporary")
    parser.add_argument("--python", default=sys.executable, help="the interpreter of a new environment")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:end])
    if options.wheel and not options.wheel.is_file():
        parser.error(f"the wheel {options.wheel} does not exist")
    if not shutil.which(options.python):
        parser.error(f"the interpreter {options.python} was not found")
    return options, sys.argv[end + 1 :]


def install(python: Path, version: str, project: Path) -> None:
    pip = (python, "-m", "pip", "install", "--no-compile")
    torch = ["--upgrade", "torch"] if version == "newest" else [f"torch=={version}.*"]
    print(f"Installing torch ({version}) and {project.name}", flush=True)
    run(*pip, *torch)
    # pip keeps an installed package of the same version, however its files have changed.
    run(python, "-m", "pip", "uninstall", "--yes", "fusedops")
    installed = run(python, "-c", "import importlib.metadata as m; print(m.version('torch'))").split()[-1]
    run(*pip, f"torch=={installed}", f"{project}[test]")


def main() -> int:
    options, pytest_arguments = parse_options()
    with tempfile.TemporaryDirectory(prefix="fusedops-") as scratch:
        venv = (options.venv or Path(scratch, "venv")).absolute()
        python = venv / "bin/python"
        if not python.exists():
            run(options.python, "-m", "venv", venv)
        project = copy_checkout(Path(scratch, "checkout"))
        install(python, options.version, options.wheel.absolute() if options.wheel else project)
        for leftover in (project / "fusedops", *project.glob("*.egg-info")):
            shutil.rmtree(leftover)
        print(run(python, "-c", DESCRIBE + REQUIRE_PREBUILT * bool(options.wheel), cwd=project), end="", flush=True)
        return subprocess.run(
            [python, "-m", "pytest", "-m", "", *pytest_arguments], cwd=project, env=environment()
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
