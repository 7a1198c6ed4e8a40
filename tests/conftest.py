"""Finds the package under test, and skips GPU tests where there is no GPU."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

_BUILT = Path(__file__).parents[1] / "build" / "python"

if importlib.util.find_spec("allfold") is None:
    sys.path.insert(0, str(_BUILT))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(_BUILT), os.environ.get("PYTHONPATH", "")])
if "PYTHONPATH" in os.environ:
    # Tests start programs in other folders.
    _folders = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, _folders))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import allfold

        if allfold.gpu_count() == 0:
            pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
