import contextlib
import subprocess
import warnings

import pytest

from net.network import Loopback, Namespaces


@pytest.fixture
def namespaces():
    """Makes hosts that have a network of their own."""
    with contextlib.ExitStack() as stack:

        def make(count, **options):
            try:
                return stack.enter_context(Namespaces(count, **options))
            except (OSError, subprocess.CalledProcessError) as error:
                pytest.skip(f"network namespaces are not allowed here: {error}")

        yield make


@pytest.fixture
def hosts(namespaces):
    """The same for a test that can do with host ids."""
    with Loopback() as loopback:

        def make(count):
            try:
                return namespaces(count)
            except pytest.skip.Exception as reason:
                warnings.warn(f"running over loopback with host ids, as {reason}", stacklevel=1)
                return loopback

        yield make
