import pytest

from fusedops.nn import _size_rules


@pytest.fixture
def at_any_size(monkeypatch):
    """Lets a patched block run fused in inference on inputs that are too small to gain."""
    monkeypatch.setattr(_size_rules, "_LEAST_INFERENCE", dict.fromkeys(_size_rules._LEAST_INFERENCE, 0))
