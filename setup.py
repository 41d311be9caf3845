"""Packages the kernels' sources, and compiles them too where torch is importable (`--no-build-isolation`)."""

import importlib.util
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class BuildWithSources(build_py):
    def run(self) -> None:
        # Files left by an earlier build would be packaged, and stale kernel sources compiled on first use.
        shutil.rmtree(Path(self.build_lib, "fusedops"), ignore_errors=True)
        super().run()
        if not self.editable_mode:
            shutil.copytree(ROOT / "csrc", Path(self.build_lib, "fusedops", "csrc"))


def prebuilt_kernels() -> dict[str, Any]:
    """One library for each operator and back end."""
    sys.path.insert(0, str(ROOT))
    from torch.utils.cpp_extension import BuildExtension

    from fusedops.build import cuda, prebuilt
    from fusedops.build.backends import CUDA, buildable_cpu_backends
    from fusedops.build.compile import write_units
    from fusedops.build.packaging import extension_for
    from fusedops.ops import _sources

    class BuildKernels(BuildExtension):
        def run(self) -> None:
            # In an editable install, a prebuilt library would hide later edits of its sources.
            if not self.editable_mode:
                super().run()

        def build_extension(self, extension: Extension) -> None:
            folder = Path(self.build_temp, extension.name)
            folder.mkdir(parents=True, exist_ok=True)
            extension.sources = [str(unit) for unit in write_units(extension.fusedops_recipe, folder)]
            super().build_extension(extension)

    extensions = []
    for backends in [buildable_cpu_backends(), *([[CUDA]] if cuda.is_wanted() else [])]:
        for name in _sources.operator_names(backends[-1].device):
            module = f"fusedops.ops.prebuilt.{prebuilt.module_name(name, backends[-1])}"
            extensions.append(extension_for(module, [_sources.recipe_for(name, backend) for backend in backends]))
    return {
        "ext_modules": extensions,
        "cmdclass": {"build_py": BuildWithSources, "build_ext": BuildKernels},
        # A free-threaded Python can neither make nor install an abi3 wheel, so its wheel is for that Python alone.
        "options": {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(
    packages=find_packages(include=["fusedops", "fusedops.*"]),
    package_data={"fusedops": ["py.typed", "include/**/*", "src/**/*", "ops/*/manifest.json", "cli/template/**/*"]},
    include_package_data=False,
    **(prebuilt_kernels() if importlib.util.find_spec("torch") else {"cmdclass": {"build_py": BuildWithSources}}),
)
