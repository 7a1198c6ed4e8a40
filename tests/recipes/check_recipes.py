"""Runs the commands of docs/recipes.md from an installed wheel, for `scripts/test recipes`.

This file's name keeps it out of other runs of pytest, which lack the frameworks.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "recipes.md").read_text()
# The frameworks' servers listen on every interface, so they get a network with only loopback. When
# the first process of a PID namespace ends, no other stays behind.
ISOLATED = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc")
# DeepSpeed leaves its shared memory behind.
SET_UP = "ip link set lo up && mount -t tmpfs tmpfs /dev/shm"
VARIABLES = {
    "PATH": f"{sys.prefix}/bin:{sys.base_prefix}/bin:{os.environ['PATH']}",
    # For a torchrun that belongs to the base environment.
    "PYTHON_EXEC": sys.executable,
    "ALLFOLD_LOG": "info",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCHFT_USE_OTEL": "false",
}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a copy of the examples, and returns all that it printed."""
    shutil.copytree(ROOT / "examples" / "recipes", tmp_path, dirs_exist_ok=True)

    def run(command, status=0):
        ended = subprocess.run(
            [*ISOLATED, "sh", "-c", f"{SET_UP} && {command}"],
            cwd=tmp_path,
            env=os.environ | VARIABLES,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert ended.returncode == status, ended.stdout
        return ended.stdout

    return run


def weights(output):
    """Of the two ranks that finish, which must agree."""
    first, second = re.findall(r"weights (\d+\.\d+)", output)
    assert first == second
    return float(first)


def served(output, name):
    """Each rank and group size that Allfold reported."""
    found = re.findall(rf'allfold: serving a PyTorch group as "{name}": rank (\d) of (\d)', output)
    return {(int(rank), int(size)) for rank, size in found}


def test_allfold_comes_from_the_wheel(shell):
    assert shell("python -m allfold.torch").strip().endswith(".so")
    assert shell("allfold nccl-path").startswith(str(Path(sys.prefix).resolve()))


def test_real_gloo_cannot_start(shell):
    """So a recipe that finishes has not used it."""
    program = "import torch, _allfold_torch.gloo as g; g.REAL(torch.distributed.HashStore(), 0, 1)"
    assert "unsupported gloo device" in shell(f'allfold run --gloo python -c "{program}"', status=1)


TORCHRUN = "torchrun --standalone --nproc-per-node 2"
DEEPSPEED = "deepspeed --num_accelerators 2 deepspeed_zero.py"


@pytest.mark.parametrize(
    ("command", "on_gloo"),
    [
        (f"allfold run --gloo {TORCHRUN} hf_trainer.py", f"{TORCHRUN} hf_trainer.py"),
        ("allfold run --gloo -n 2 hf_accelerate.py", f"{TORCHRUN} hf_accelerate.py"),
        ("allfold run --gloo lightning_ddp.py", "python lightning_ddp.py"),
        (f"DS_ACCELERATOR=cpu allfold run --gloo {DEEPSPEED}", f"DS_ACCELERATOR=cpu {DEEPSPEED}"),
    ],
    ids=["trainer", "accelerate", "lightning", "deepspeed"],
)
def test_the_weights_are_those_of_gloo(shell, command, on_gloo):
    assert command in MANUAL
    output, expected = shell(command), shell(on_gloo)
    assert served(output, "gloo") == {(0, 2), (1, 2)}
    assert served(expected, "gloo") == set()
    # A sum of two terms has only one order.
    assert weights(output) == weights(expected)


@pytest.mark.parametrize(
    ("variables", "command", "name"),
    [
        ("", "allfold run --gloo torchft_replicas.py", "gloo"),
        # Real Gloo fails on a transport that it does not know.
        ("GLOO_DEVICE_TRANSPORT=none", "python torchft_replicas.py --allfold", "allfold"),
    ],
    ids=["gloo", "allfold"],
)
def test_torchft_carries_on_after_a_death(shell, variables, command, name):
    assert command in MANUAL
    output = shell(f"{variables} {command}")
    assert served(output, name) == {(0, 3), (1, 3), (2, 3), (0, 2), (1, 2)}
    assert weights(output) > 0
