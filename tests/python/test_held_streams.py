"""Behind PyTorch's back end and libnccl.so.2, nobody reads a failed call's output unawares."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from subprocess import Popen

import pytest

from .harness import DEADLINE, job, program

pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
ALL_NAN = "{'nan'}\n"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch: pytest.MonkeyPatch) -> None:
    from allfold.torch import _build

    _build.build()
    monkeypatch.delenv(HANDLING, raising=False)
    monkeypatch.setenv("ALLFOLD_FAILURE_GRACE", "0.2")


@contextlib.contextmanager
def survivor(interface: str, remedy: str, folder: Path) -> Iterator["Popen[str]"]:
    with job(2, program("held_stream", interface, remedy, folder)) as (first, _):
        yield first


@pytest.mark.parametrize(
    ("interface", "remedy"), [("torch", "none"), ("nccl", "none"), ("nccl", "poll")]
)
def test_a_failure_that_nobody_deals_with_ends_the_process(
    interface: str, remedy: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    # Under MPS, a process that ends with a kernel running disturbs the server's other clients.
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    with survivor(interface, remedy, tmp_path) as rank:
        output, errors = rank.communicate(timeout=DEADLINE)
    assert (rank.returncode, output) == (1, ""), errors
    assert "rank 1" in errors
    assert "the process ends" in errors


@pytest.mark.parametrize(
    ("interface", "remedy"), [("torch", "call"), ("torch", "barrier"), ("nccl", "call")]
)
def test_a_failure_that_is_raised_holds_nothing(
    interface: str, remedy: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("ALLFOLD_FAILURE_GRACE", "30")
    with survivor(interface, remedy, tmp_path) as rank:
        output, errors = rank.communicate(timeout=DEADLINE)
    assert (rank.returncode, output) == (0, ALL_NAN), errors


@pytest.mark.parametrize("interface", ["torch", "nccl"])
@pytest.mark.parametrize(
    ("handling", "words"), [("0", "is held until"), ("2", "goes on, with NaN")]
)
def test_pytorchs_variable_keeps_the_process(
    interface: str, handling: str, words: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv(HANDLING, handling)
    with survivor(interface, "abort" if handling == "0" else "none", tmp_path) as rank:
        assert rank.stderr is not None
        assert any(words in line for line in rank.stderr)
        output, errors = rank.communicate("abort\n", timeout=DEADLINE)
    assert (rank.returncode, output) == (0, ALL_NAN), errors
