import pytest

from .harness import cpu_ranks


@pytest.fixture
def comm():
    """One rank on the CPU."""
    with cpu_ranks(1)[0] as only:
        yield only
