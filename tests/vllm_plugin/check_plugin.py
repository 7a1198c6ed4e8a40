"""The plug-in under vLLM's official wheel, on CPU ranks. `scripts/test vllm` runs this."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from allfold.torch import _build

pytestmark = pytest.mark.timeout(600)
FOLDER = Path(__file__).parent
VARIABLES = {
    "VLLM_PLUGINS": "allfold",
    "VLLM_TARGET_DEVICE": "cpu",
    # The CPU platform insists on Triton, which counts as usable if the GPUs are hidden.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_DISABLE_PYNCCL": "1",
    # Nothing may leave the machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def launch(tmp_path):
    """Runs a function of programs.py on each rank, and gives their exit codes."""
    _build.build()

    def run(program, size, **changes):
        variables = os.environ | VARIABLES | changes | {"VLLM_CACHE_ROOT": str(tmp_path)}
        variables["PYTHONPATH"] += os.pathsep + str(FOLDER.parent)
        variables = {name: value for name, value in variables.items() if value is not None}
        command = [sys.executable, FOLDER / "programs.py", program, tmp_path, str(size)]
        ranks = [subprocess.Popen([*command, str(rank)], env=variables) for rank in range(size)]
        try:
            return [rank.wait(400) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()

    return run


@pytest.mark.parametrize("plugins", [None, "lora_filesystem_resolver"])
def test_it_is_inert_unless_it_is_named(launch, plugins):
    assert launch("inert", 2, VLLM_PLUGINS=plugins) == [0] * 2


def test_the_configuration(launch):
    assert launch("configuration", 1, VLLM_PLUGINS="lora_filesystem_resolver,allfold") == [0]


@pytest.mark.parametrize("program", ["collectives", "cuda_communicator", "layers"])
def test_three_ranks(launch, program):
    assert launch(program, 3) == [0] * 3


def test_beside_pipeline_parallelism(launch):
    assert launch("pipeline", 4) == [0] * 4


def test_a_dead_rank_is_named(launch):
    assert launch("death", 3) == [0, 0, -signal.SIGKILL]
