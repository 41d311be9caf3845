"""A custom-operator SDK for PyTorch, and fused operators built with it."""

from fusedops import build, composite, meta, nn, testing
from fusedops._version import __version__
from fusedops.build import BuildError
from fusedops.defining import define
from fusedops.fusing import fuse, scan
from fusedops.loading import load, load_inline, load_library
from fusedops.meta import DeclarationError
from fusedops.ops.feedforward import fused_feedforward
from fusedops.ops.gate_attention import fused_gate_attention
from fusedops.ops.gated_feedforward import fused_gated_feedforward
from fusedops.ops.gru import gru
from fusedops.patching import freeze, patch, unpatch
from fusedops.patching.comparing import compare
from fusedops.patching.registering import register_block
from fusedops.runtime.calling.operator import OpFunction
from fusedops.runtime.loading.pickling import register_with_pickle
from fusedops.runtime.stored.released import register_moved_modules

register_with_pickle()
register_moved_modules()

__all__ = [
    "BuildError",
    "DeclarationError",
    "OpFunction",
    "__version__",
    "build",
    "compare",
    "composite",
    "define",
    "freeze",
    "fuse",
    "fused_feedforward",
    "fused_gate_attention",
    "fused_gated_feedforward",
    "gru",
    "load",
    "load_inline",
    "load_library",
    "meta",
    "nn",
    "patch",
    "register_block",
    "scan",
    "testing",
    "unpatch",
]
