"""libnccl.so.2 as its clients load it, and the commands that lead to it."""

import importlib.util
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from allfold._paths import NCCL_LIBRARY, PREFIX
from python.harness import ALLFOLD, finish, launch

HERE = Path(__file__).parent
LIBRARY = str(NCCL_LIBRARY.resolve())
#: What NCCL 2.32.3 exports, apart from the names for profilers.
FUNCTIONS = set((HERE / "functions.txt").read_text().split())
ON_CPU = {"ALLFOLD_DEVICE": "cpu"}
# A program that has its own NCCL, found by its rpath, as PyTorch has.
OTHER_NCCL = "int ncclGetVersion(int* version) { *version = 1; return 0; }"
ASKS_VERSION = """#include <nccl.h>
#include <stdio.h>
int main(void) { int version; ncclGetVersion(&version); printf("%d\\n", version); }
"""


def output_of(*command, **keywords):
    return subprocess.check_output(command, text=True, **keywords)


def succeeded(ended):
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_it_exports_all_of_nccl_and_nothing_else():
    exported = output_of("nm", "-D", "--defined-only", "--format=posix", LIBRARY).splitlines()
    for_profilers = {f"p{name}" for name in FUNCTIONS - {"ncclResetDebugInitInternal"}}
    assert {line.split()[0] for line in exported} == FUNCTIONS | for_profilers
    dynamic = output_of("readelf", "-d", LIBRARY)
    assert "[libnccl.so.2]" in dynamic
    assert "libcuda" not in dynamic
    assert "VERDEF" not in dynamic


def test_what_it_lacks_fails_and_says_so():
    declared = set(re.findall(r"(nccl\w+)\(", (PREFIX / "include/allfold/nccl/nccl.h").read_text()))
    # lacking.py checks these by itself, or they return nothing.
    special = "Team|QueryProperties|ResetDebugInit|CalcSlots"
    lacking = [name for name in FUNCTIONS - declared if not re.search(special, name)]
    assert {"ncclDevCommCreate", "ncclPutSignal"} < set(lacking)
    command = [*ALLFOLD, "run", "--nccl", HERE / "programs/lacking.py", *lacking]
    ended = finish(command, ON_CPU | {"NCCL_DEBUG": "warn"})
    for name, line in zip(lacking, succeeded(ended).splitlines(), strict=True):
        assert line.startswith(f"{name} 5 {name}: Allfold does not support ")
        assert f"allfold: {name}: Allfold does not support " in ended.stderr
    assert ended.stderr.startswith("allfold: libnccl.so.2 is Allfold ")


def test_it_replaces_the_nccl_that_a_program_brings(tmp_path):
    def compile_c(source, *options):
        output_of("cc", "-x", "c", "-", "-x", "none", *options, input=source, cwd=tmp_path)

    compile_c(OTHER_NCCL, "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-o", "libnccl.so.2")
    linking = f"-Wl,-rpath,{tmp_path},--disable-new-dtags,-z,now"
    compile_c(ASKS_VERSION, f"-I{PREFIX}/include/allfold/nccl", "libnccl.so.2", linking)
    program = tmp_path / "a.out"
    assert output_of(program) == "1\n"
    assert succeeded(launch(1, "--nccl", program)) == "[0] 23203\n"
    assert succeeded(finish([*ALLFOLD, "nccl-path"])) == f"{LIBRARY}\n"


def test_without_a_rank_count_only_the_preload_changes():
    script = "echo $LD_PRELOAD ${ALLFOLD_RANK-none}; exit 3"
    command = [*ALLFOLD, "run", "--nccl", "sh", "-c", script]
    ended = finish(command, {"LD_PRELOAD": "/absent/libnccl.so.2 libm.so.6"})
    assert (ended.returncode, ended.stdout) == (3, f"libm.so.6:{LIBRARY} none\n")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [(["true"], 2, "with -n"), (["--nccl", "./absent"], 127, "cannot start ./absent")],
)
def test_bad_command_lines(arguments, status, words):
    ended = finish([*ALLFOLD, "run", *arguments])
    assert ended.returncode == status
    assert words in ended.stderr


def test_every_type_and_operator_then_a_death(device):
    program = HERE / "programs/client.py"
    ended = launch(3, "--nccl", "--keep-going", program, variables={"ALLFOLD_DEVICE": device})
    assert sorted(succeeded(ended).splitlines()) == ["[0] survivors: 2", "[2] survivors: 2"]
    assert "allfold: " not in ended.stderr


def test_no_timeout_is_the_default():
    variables = ON_CPU | {"ALLFOLD_LOG": "info", "ALLFOLD_TIMEOUT": " "}
    ended = finish([*ALLFOLD, "run", "--nccl", HERE / "programs/lacking.py"], variables)
    assert ended.returncode == 0
    assert "timeout inf s" in ended.stderr


def require(module):
    # Without importing it, which could load NVIDIA's NCCL into this process.
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")


@pytest.mark.gpu
@pytest.mark.parametrize("non_blocking", ["0", "1"])
def test_pytorchs_nccl_back_end(non_blocking):
    require("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1", "--virtual-local-rank"]
    variables = {"CUDA_VISIBLE_DEVICES": "0,0,0,0", "TORCH_NCCL_USE_COMM_NONBLOCKING": non_blocking}
    command = [*ALLFOLD, "run", "--nccl", *torchrun, HERE / "programs/pytorch_on_nccl.py"]
    assert succeeded(finish(command, variables, timeout=110)).count("passed") == 4 * 4


@pytest.mark.gpu
def test_sleep_mode_and_exported_memory():
    require("torch")
    assert succeeded(launch(2, "--nccl", HERE / "programs/serving.py")).count("passed") == 2 * 4


@pytest.mark.gpu
def test_the_jax_recipe():
    require("jax")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    variables = {"NCCL_DEBUG": "VERSION", "JAX_COORDINATOR_ADDRESS": address}
    recipe = HERE.parents[1] / "examples/recipes/jax_gpus.py"
    ended = launch(2, "--nccl", recipe, variables=variables, timeout=110)
    assert succeeded(ended).count("are right") == 2
    assert ended.stderr.count("libnccl.so.2 is Allfold") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("client", ["cupy", "nccl4py"])
def test_python_clients(client):
    require("cupy")
    if client == "nccl4py":
        require("nccl")
    ended = launch(3, "--nccl", HERE / "programs/python_clients.py", client)
    assert succeeded(ended).count("passed") == 3
