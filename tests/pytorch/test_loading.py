"""Finding the back end, building it, and staying out of the way."""

import concurrent.futures
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import _allfold_torch
from allfold.torch import _build


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """An empty cache, and a way to make a shell script the compiler."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", f"sh {tmp_path / 'compiler'}")
    return (tmp_path / "compiler").write_text


def test_import_of_torch_knows_the_name_and_loads_nothing():
    program = (
        "import sys, torch\n"
        "assert torch.distributed.is_backend_available('allfold')\n"
        "assert 'allfold' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_failure_to_register_does_not_break_the_import(monkeypatch):
    monkeypatch.delattr(dist, "Backend")
    _allfold_torch.autoload()
    with pytest.raises(ImportError):
        _allfold_torch.register()


def test_other_groups_keep_their_default_back_end(monkeypatch):
    """In a new process, since `torch._dynamo` registers a back end that has the same effect."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = (
        "import torch.distributed as dist, allfold.torch\n"
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "assert dist.group.WORLD.name() == 'gloo'\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ranks_that_start_together_compile_once(compiler, tmp_path):
    compiler(
        f"echo run >> {tmp_path}/runs\n"
        'while [ "$1" != -o ]; do shift; done\n'
        'printf half > "$2"; sleep 0.3; printf whole > "$2"\n'
    )
    with concurrent.futures.ThreadPoolExecutor(6) as ranks:
        modules = list(ranks.map(lambda _: _build.build().read_text(), range(6)))
    assert modules == ["whole"] * 6
    assert (tmp_path / "runs").read_text() == "run\n"


def test_each_pytorch_gets_its_own_build(compiler, monkeypatch):
    compiler('while [ "$1" != -o ]; do shift; done; touch "$2"')
    first = _build.build()
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert _build.build() != first


def test_builds_that_fail_say_why(compiler, monkeypatch, tmp_path):
    compiler("echo 'all.cpp:1: error: no luck' >&2; exit 1")
    with pytest.raises(_build.BuildError, match=r"(?s)build\.log.*error: no luck"):
        _build.build()
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(_build.BuildError, match=r"no C\+\+ compiler called absent\+\+; install"):
        _build.build()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "compiler"))
    with pytest.raises(_build.BuildError, match="TORCH_EXTENSIONS_DIR names another"):
        _build.build()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(_build.BuildError, match=r"needs PyTorch 2\.10 or later"):
        _build.build()
