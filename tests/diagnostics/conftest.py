import pytest

from net.conftest import namespaces
from net.network import Loopback

__all__ = ["namespaces"]


@pytest.fixture
def loopback():
    with Loopback() as hosts:
        yield hosts
