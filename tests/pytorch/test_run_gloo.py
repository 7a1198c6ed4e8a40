"""`allfold run --gloo`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import _allfold_torch

SITE = str(Path(_allfold_torch.__file__).parents[1])
ONE_GROUP = (
    "import torch, torch.distributed as dist\n"
    "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
)
SERVED = 'allfold: serving a PyTorch group as "gloo": rank 0 of 1\n'


def run(*command, **variables):
    environment = os.environ | {"ALLFOLD_LOG": "info", "GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


def run_gloo(*command, **variables):
    return run(sys.executable, "-m", "allfold", "run", "--gloo", *command, **variables)


def test_nothing_changes_without_it():
    check = "import sys; assert not {'allfold', '_allfold_torch.gloo'} & sys.modules.keys()"
    ended = run(sys.executable, "-c", ONE_GROUP + check)
    assert ended.returncode == 0, ended.stderr
    assert "allfold:" not in ended.stderr


def test_ranks_meet_through_the_environment():
    program = (
        "import os, torch, torch.distributed as dist\n"
        "assert 'libnccl.so.2' in os.environ['LD_PRELOAD']\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(x := torch.tensor(int(os.environ['LOCAL_RANK']) + 1))\n"
        "print(x.item())\n"
    )
    ended = run_gloo("--nccl", "-n", "2", sys.executable, "-c", program)
    assert sorted(ended.stdout.splitlines()) == ["[0] 3", "[1] 3"], ended.stderr
    for rank in range(2):
        assert f'"gloo": rank {rank} of 2' in ended.stderr


@pytest.mark.parametrize(
    "change",
    [
        ["TORCH_DEVICE_BACKEND_AUTOLOAD=0"],
        [f"PYTHONPATH={SITE}"],
        ["-u", "GLOO_DEVICE_TRANSPORT"],
        ["GLOO_DEVICE_TRANSPORT=TCP"],
    ],
    ids=["no plug-ins", "own path", "no transport", "own transport"],
)
def test_a_script_may_change_a_variable(change):
    ended = run_gloo("env", *change, sys.executable, "-c", ONE_GROUP)
    assert ended.returncode == 0, ended.stderr
    assert SERVED in ended.stderr


def test_real_gloo_fails_where_nothing_replaced_it():
    hidden = (f"PYTHONPATH={SITE}", "TORCH_DEVICE_BACKEND_AUTOLOAD=0")
    ended = run_gloo("env", *hidden, sys.executable, "-c", ONE_GROUP)
    assert ended.returncode == 1
    assert "unsupported gloo device" in ended.stderr


def test_a_python_without_allfold_fails_at_its_first_group():
    program = "import sys; sys.modules['_allfold_torch'] = None; import torch; print('imported')\n"
    ended = run_gloo(sys.executable, "-c", program + ONE_GROUP, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert (ended.returncode, ended.stdout) == (1, "imported\n")
    assert f"{sys.executable} has no Allfold" in ended.stderr


def test_a_back_end_that_cannot_be_built_is_an_error(tmp_path):
    ended = run_gloo(
        sys.executable, "-c", ONE_GROUP, TORCH_EXTENSIONS_DIR=str(tmp_path), CXX="absent++"
    )
    assert ended.returncode == 1
    assert "cannot build the back end" in ended.stderr


def test_encryption_is_not_dropped():
    ended = run_gloo("true", GLOO_DEVICE_TRANSPORT="TCP_TLS")
    assert ended.returncode == 1
    assert "does not encrypt" in ended.stderr


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')\nMARK = 7\n")
    program = "import sitecustomize, sys; print(sitecustomize.MARK, 'torch' in sys.modules)"
    # Twice, as when a script that runs under --gloo asks for it again.
    again = (sys.executable, "-m", "allfold", "run", "--gloo")
    ended = run_gloo(*again, sys.executable, "-uc", program, PYTHONPATH=f"{tmp_path}:{SITE}")
    assert ended.stdout.endswith("mine\n7 False\n"), ended.stderr
