import pytest

pytest.importorskip("torch")


@pytest.fixture(scope="session", autouse=True)
def built():
    """Compiles the back end outside any test's ranks, which have a deadline."""
    from allfold.torch import _build

    return _build.build()
