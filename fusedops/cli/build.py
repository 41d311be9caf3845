"""`python -m fusedops build`: compiles the built-in operators into the cache, ahead of their first call."""

from collections.abc import Sequence

from fusedops.build import backends, cuda
from fusedops.ops import _builtin, _sources


def run(operators: Sequence[str], *, portable: bool) -> None:
    known = _sources.operator_names()
    if unknown := [name for name in operators if name not in known]:
        raise ValueError(f"there is no operator {unknown[0]!r}: choose from {', '.join(known)}")
    for_cpu = backends.buildable_cpu_backends() if portable else [backends.default_backend("cpu")]
    for backend in [*for_cpu, *[backends.CUDA] * cuda.is_wanted()]:
        for name in _sources.operator_names(backend.device):
            if name in operators or not operators:
                print(f"{name} for {backend.name}: {_builtin.library_path(name, backend)}", flush=True)
