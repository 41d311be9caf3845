import pytest

from tests.sdk.libraries import features


@pytest.fixture(scope="session")
def ops():
    return features()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"
