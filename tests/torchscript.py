"""torch 2.16 has no `torch.jit.trace`, `script`, `save` or `load`. Its ONNX exporter still traces with dynamo=False."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no torch.jit.trace")
