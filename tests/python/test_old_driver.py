"""A driver that is too old for the build is an error, where no driver at all means the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from allfold import _core

from .harness import ALLFOLD, finish

pytestmark = pytest.mark.skipif(not _core.built_with_cuda(), reason="built without CUDA")

DRIVER = """
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = 11040; return 0; }
"""
JOIN = [sys.executable, "-c", "import allfold; print(allfold.init().device)"]


def with_driver(folder: Path, status: int) -> dict[str, str]:
    """The variables under which a process finds CUDA 11.4's driver, whose start gives `status`."""
    command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "ALLFOLD_DEVICE": ""}


def test_an_old_driver_is_an_error_with_its_reason(tmp_path: Path) -> None:
    variables = with_driver(tmp_path, 0)
    ended = finish(JOIN, variables)
    assert "CudaError: could not start CUDA: CUDA driver version is insufficient" in ended.stderr
    assert finish(JOIN, variables | {"ALLFOLD_DEVICE": "cpu"}).stdout == "cpu\n"

    ended = finish([*ALLFOLD, "doctor"], variables)
    assert (ended.returncode, ended.stderr) == (1, "")
    (problem,) = (line for line in ended.stdout.splitlines() if line.startswith("PROBLEM"))
    assert "driver version is insufficient" in problem


@pytest.mark.parametrize("status", [34, 100], ids=["stub", "no device"])
def test_a_driver_with_no_gpu_means_the_cpu(tmp_path: Path, status: int) -> None:
    assert finish(JOIN, with_driver(tmp_path, status)).stdout == "cpu\n"
