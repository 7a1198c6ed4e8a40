"""What can be checked of GPU arrays and streams without a GPU."""

import sys
from types import SimpleNamespace

import pytest

from allfold._buffers import describe
from allfold._devices import choose_stream, to_device

from .harness import failure_of


def cuda_array(**fields):
    plain = {"shape": (2, 3), "typestr": "<f4", "data": (4096, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=plain | fields)


@pytest.mark.parametrize(
    ("stream", "handle"),
    [
        (64, 64),
        (1, 0),
        (SimpleNamespace(cuda_stream=64), 64),
        (SimpleNamespace(ptr=64), 64),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 64)), 64),
    ],
)
def test_forms_of_stream(stream, handle):
    assert choose_stream(stream, 0) == handle


@pytest.mark.parametrize("stream", [True, -1, "default", 1 << 64])
def test_bad_streams(stream):
    assert f"stream is {stream!r}" in str(failure_of(choose_stream, stream, 0))


def test_no_framework_means_the_default_stream(monkeypatch):
    for framework in ("torch", "cupy"):
        monkeypatch.delitem(sys.modules, framework, raising=False)
    assert choose_stream(None, 0) == 0


@pytest.mark.parametrize(
    ("own", "given", "chosen"), [(None, None, None), (64, None, 64), (64, 128, 128)]
)
def test_a_cuda_array_is_read_with_its_stream(own, given, chosen):
    array = cuda_array(stream=own, strides=(12, 4))
    address, size, _, stream, owner = describe(array, "recvbuf", True, 0, given)
    assert (address, size, stream, owner) == (4096, 24, chosen, array)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"strides": (4, 8)}, "strides (4, 8)"),
        ({"data": (4096, True)}, "read-only"),
        ({"typestr": "|V2"}, "V2"),
        ({"mask": cuda_array()}, "masked"),
    ],
)
def test_refused_cuda_arrays(fields, reason):
    assert reason in str(failure_of(describe, cuda_array(**fields), "recvbuf", True, 0, None))


@pytest.mark.parametrize(
    "device", [1, "cuda:1", SimpleNamespace(device_id=1), SimpleNamespace(id=1)]
)
def test_forms_of_device(device):
    assert (to_device(device), to_device(device).device_id) == ("cuda:1", 1)
