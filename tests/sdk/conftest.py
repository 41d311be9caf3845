import pytest

from tests.sdk.libraries import features


@pytest.fixture(scope="session")
def ops():
    return features()
