"""A build that leaves out CUDA and UCX says so, in the doctor and in each error that follows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from net.network import Loopback, finish

ROOT = Path(__file__).parents[2]
NO_CUDA = "this Allfold was built without CUDA"
DRIVER = "int cuInit(unsigned flags) { return STATUS; }"
NO_DEVICE = 100
NCCL_CLIENT = """
import ctypes
nccl = ctypes.CDLL(None)
nccl.ncclGetLastError.restype = ctypes.c_char_p
class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]
def last_error():
    return nccl.ncclGetLastError(None).decode()
made, unique_id = ctypes.byref(ctypes.c_void_p()), UniqueId()
nccl.ncclGetUniqueId(ctypes.byref(unique_id))
"""

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The folder that it is installed in."""
    folder = tmp_path_factory.mktemp("partial")
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    variables = {
        "ALLFOLD_CUDA": "OFF",
        "CMAKE_ARGS": "-DALLFOLD_UCX=OFF -DALLFOLD_WERROR=ON",
        "SKBUILD_BUILD_DIR": "build/partial",
    }
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder, ROOT]
    subprocess.run(command, env=os.environ | variables, check=True)
    return folder


@pytest.fixture
def python(package):
    def run(*arguments, **variables):
        environment = os.environ | {"PYTHONPATH": str(package), "ALLFOLD_DEVICE": ""} | variables
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_the_doctor_names_both(python):
    ended = python("-m", "allfold", "doctor")
    assert ended.returncode == 0, ended.stdout
    report = " ".join(ended.stdout.split())
    assert "built without CUDA and without UCX" in report
    assert "this build has no CUDA For GPUs, build Allfold again with nvcc" in report
    assert "note UCX this build has no UCX" in report
    assert "install libucx-dev" in report


@pytest.mark.parametrize(
    "call",
    [
        "allfold.init(device='cuda')",
        "allfold.Communicator.init_all([0, 1])",
        "allfold.mem_alloc(8, 'cuda:0')",
        "allfold.init().allreduce(on_gpu, on_gpu, allfold.SUM)",
    ],
)
def test_a_cuda_device_or_array_is_refused(python, call):
    program = "import allfold\nclass OnGpu: __cuda_array_interface__ = {}\non_gpu = OnGpu()\n"
    assert NO_CUDA in python("-c", program + call).stderr.splitlines()[-1]


def test_a_cuda_tensor_is_refused_by_the_pytorch_back_end(python):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    program = """
import torch, torch.distributed as dist
dist.init_process_group("allfold", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1, device="cuda"))
"""
    assert NO_CUDA in python("-c", program).stderr


@pytest.mark.parametrize(
    "call",
    [
        "ncclCommInitRank(made, 1, unique_id, 0)",
        "ncclCommInitAll(made, 1, None)",
        "ncclMemAlloc(made, ctypes.c_size_t(8))",
    ],
)
def test_libnccl_takes_host_memory_only_with_no_gpu_or_when_asked(python, tmp_path, call):
    def outcome(driver_status, **variables):
        command = ["cc", "-shared", "-fPIC", f"-DSTATUS={driver_status}", "-xc", "-"]
        driver = tmp_path / "libcuda.so.1"
        subprocess.run([*command, "-o", driver], input=DRIVER, text=True, check=True)
        client = [sys.executable, "-c", f"{NCCL_CLIENT}print(nccl.{call}, last_error())"]
        launcher = ["-m", "allfold", "run", "--nccl"]
        return python(*launcher, *client, LD_LIBRARY_PATH=str(tmp_path), **variables).stdout

    with_gpu = outcome(0)
    assert with_gpu.startswith("1 ")
    assert f"this machine has a GPU, but {NO_CUDA}" in with_gpu
    assert outcome(0, ALLFOLD_DEVICE="cpu").startswith("0 ")
    assert outcome(NO_DEVICE).startswith("0 ")


def test_ranks_on_two_hosts_are_refused(package):
    with Loopback() as network:
        path = f"{package}:{ROOT / 'tests'}"
        for (line,) in finish(network.start_ranks("ab", "add_up", PYTHONPATH=path)):
            assert line.startswith("ResourceError")
            assert "need UCX, and this Allfold was built without it" in line
