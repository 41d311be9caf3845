"""Which GPUs to compile for, and which ones a library can run on."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops.build.errors import BuildError

# The names that torch takes in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}


class Target(NamedTuple):
    """Machine code ("sm") or PTX ("compute") for a compute capability such as 86."""

    kind: str
    capability: int
    suffix: str = ""

    def __str__(self) -> str:
        return f"{self.kind}_{self.capability}{self.suffix}"

    def serves(self, gpu: int) -> bool:
        """Without a suffix, machine code also runs on later GPUs of its major version, and PTX on all later ones."""
        if self.suffix == "a":
            return gpu == self.capability
        is_portable = self.kind == "compute" and not self.suffix
        return gpu >= self.capability and (is_portable or gpu // 10 == self.capability // 10)


def listed() -> list[str]:
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return [each for name in names if name != "native" for each in _FAMILIES.get(name, name).split()]


def targets(oldest: float = 0, *, to_run_here: bool = True) -> list[Target]:
    """TORCH_CUDA_ARCH_LIST, or else the visible GPUs, less those of a compute capability below `oldest`.

    A library that is `to_run_here` also gets machine code for each visible GPU that the list has none for.
    """
    if torch.version.hip:
        raise BuildError("this torch is built for AMD's ROCm, and CUDA kernels need an NVIDIA GPU")
    found = {target for name in listed() for target in _parse(name)}
    if to_run_here or not found:
        machine_code = [target for target in found if target.kind == "sm"]
        found |= {Target("sm", gpu) for gpu in _visible() if not any(target.serves(gpu) for target in machine_code)}
    if not found:
        raise BuildError("there is no GPU to compile for: set TORCH_CUDA_ARCH_LIST, such as to '8.0;9.0'")
    needed = _visible() if to_run_here and _visible() else [target.capability for target in found]
    if max(needed) < 10 * oldest:
        raise BuildError(f"these kernels need a GPU of compute capability {oldest} or more, got {max(needed) / 10}")
    return sorted(target for target in found if target.capability >= 10 * oldest)


def nvcc_flags(wanted: Iterable[Target], nvcc: Path) -> list[str]:
    """A GPU that is newer than nvcc gets the PTX of the newest older one, which its driver compiles.

    torch would add such flags itself, but not if any other flag contains "arch", as a path through "research" does.
    """
    known = _known_to(nvcc)
    flags = set()
    for target in wanted:
        if target.capability not in known and (older := [each for each in known if each < target.capability]):
            target = Target("compute", max(older))
        flags.add(f"-gencode=arch={target._replace(kind='compute')},code={target}")
    return sorted(flags)


def build_tag(oldest: float) -> str:
    """What a library built for a wheel can run on, for its file name: "cuda13_sm_80_sm_90"."""
    return "_".join([f"cuda{torch_major()}", *map(str, targets(oldest, to_run_here=False))])


def can_run(tag: str) -> bool:
    """Whether a library with this `build_tag` has torch's CUDA runtime, and code for every visible GPU.

    PTX from before 8.0 would run on a later GPU, but without its tensor cores.
    """
    found = re.findall(r"(sm|compute)_(\d+)([af]?)", tag)
    built = [Target(kind, int(capability), suffix) for kind, capability, suffix in found]
    return f"cuda{torch_major()}_" in tag and all(
        any(target.serves(gpu) and target.capability >= min(gpu, 80) for target in built) for gpu in _visible()
    )


def torch_major() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def _parse(name: str) -> list[Target]:
    if not (match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", name)):
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST must hold compute capabilities such as '8.0;9.0+PTX', or names such as 'Ampere', "
            f"got {name!r}"
        )
    return [Target(kind, int(match[1] + match[2]), match[3]) for kind in (("sm", "compute") if match[4] else ("sm",))]


def _visible() -> list[int]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [10 * major + minor for major, minor in capabilities]


@functools.cache
def _known_to(nvcc: Path) -> set[int]:
    listing = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, check=False).stdout
    return {int(number) for number in re.findall(rb"compute_(\d+)", listing)}
