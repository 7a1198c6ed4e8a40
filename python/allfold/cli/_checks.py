"""What `allfold doctor` reads off the machine."""

import glob
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import allfold
from allfold import _core
from allfold._paths import PREFIX

_MIB = 1 << 20
_DRIVER_ADVICE = "Run nvidia-smi: the driver must work, and be as new as the toolkit of this build."


class Finding(NamedTuple):
    level: Literal["ok", "note", "PROBLEM"]
    topic: str
    text: str
    advice: str = ""


def describe_machine() -> Iterator[Finding]:
    yield _build()
    yield Finding("ok", "system", f"{platform.platform()}, Python {platform.python_version()}")
    yield _instruction_set()
    yield _cores()
    yield from _gpus()
    yield _ucx()
    yield from _limits()
    yield _memory()
    yield from _variables()


def _build() -> Finding:
    cuda = "with" if _core.built_with_cuda() else "without"
    ucx = "with" if _core.built_with_ucx() else "without"
    text = f"{allfold.__version__}, built {cuda} CUDA and {ucx} UCX, in {PREFIX}"
    return Finding("ok", "Allfold", text)


def _instruction_set() -> Finding:
    best, *others = allfold.instruction_sets()
    also = f" (also {', '.join(others)})" if others else ""
    return Finding("ok", "instruction set", best + also)


def _read(path: str) -> list[str]:
    try:
        return Path(path).read_text().split()
    except OSError:
        return []


def _cores() -> Finding:
    cores = len(os.sched_getaffinity(0))
    quota = _read("/sys/fs/cgroup/cpu.max")
    if quota and quota[0] != "max" and (share := int(quota[0]) / int(quota[1])) < cores:
        text = f"{cores}, but the container may use only the time of {share:g}"
        return Finding("note", "cores", text, "Ranks stall when the quota is spent: raise it.")
    return Finding("ok", "cores", str(cores))


def _gpus() -> Iterator[Finding]:
    try:
        gpus = [_core.gpu_info(index) for index in range(allfold.gpu_count())]
    except allfold.CudaError as error:
        yield Finding("PROBLEM", "GPUs", str(error), _DRIVER_ADVICE)
        return
    if not gpus:
        yield _no_gpu()
        yield Finding("ok", "peer access", "needs two GPUs")
        yield Finding("ok", "MPS", "needs a GPU")
        return
    for index, gpu in enumerate(gpus):
        size = f"{gpu['multiprocessors']} SMs, {gpu['memory_bytes'] // _MIB} MiB"
        yield Finding(
            "ok", f"GPU {index}", f"{gpu['name']}, sm_{gpu['compute_capability']}, {size}"
        )
    yield _peer_access(gpus)
    if any(gpu["under_mps"] for gpu in gpus):
        yield Finding("ok", "MPS", "on: processes that share a GPU run at the same time")
    else:
        advice = "To run several ranks on a GPU, use threads, or `nvidia-cuda-mps-control -d`."
        yield Finding(
            "note", "MPS", "off: processes that share a GPU are time-sliced, which is slow", advice
        )


def _no_gpu() -> Finding:
    there_is_one = bool(glob.glob("/dev/nvidia[0-9]*"))
    if not _core.built_with_cuda():
        text = f"{'there is one, but' if there_is_one else 'none, and'} this build has no CUDA"
        advice = "For GPUs, build Allfold again with nvcc (CUDA 12 or later) on PATH."
        return Finding("note", "GPUs", text, advice)
    if not there_is_one:
        return Finding("ok", "GPUs", "none: communicators use the CPU")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        text = f"none, with CUDA_VISIBLE_DEVICES={visible!r}"
        return Finding("note", "GPUs", text, "Unset it to use them.")
    return Finding("PROBLEM", "GPUs", "there is one, but CUDA cannot use it", _DRIVER_ADVICE)


def _peer_access(gpus: list["_core.GpuInfo"]) -> Finding:
    if len(gpus) < 2:
        return Finding("ok", "peer access", "needs two GPUs")
    missing = [
        f"{index} to {peer}"
        for index, gpu in enumerate(gpus)
        for peer in range(len(gpus))
        if peer != index and peer not in gpu["peers"]
    ]
    if not missing:
        return Finding("ok", "peer access", "between all GPUs")
    advice = "Keep each communicator to GPUs that reach each other: see `nvidia-smi topo -p2p r`."
    return Finding("note", "peer access", f"none from GPU {', '.join(missing)}", advice)


def _ucx() -> Finding:
    try:
        ucx = _core.ucx_info()
    except allfold.ResourceError as error:
        lack = "none to use" if _core.built_with_ucx() else "this build has no UCX"
        advice = f"{str(error)[0].upper()}{str(error)[1:]}."
        return Finding("note", "UCX", f"{lack}; ranks on one host do not need it", advice)
    return Finding("ok", "UCX", f"{ucx['version']} in {ucx['file']}, for ranks on several hosts")


def _limits() -> Iterator[Finding]:
    for topic, limit, flag, unit, enough in (
        ("open files", resource.RLIMIT_NOFILE, "-n", "", 256),
        ("processes", resource.RLIMIT_NPROC, "-u", "", 256),
        ("address space", resource.RLIMIT_AS, "-v", " MiB", 8192),
        # It applies to shared memory too.
        ("file size", resource.RLIMIT_FSIZE, "-f", " MiB", 1024),
    ):
        soft = resource.getrlimit(limit)[0]
        amount = soft // _MIB if unit else soft
        if soft == resource.RLIM_INFINITY:
            yield Finding("ok", topic, "no limit")
        elif amount >= enough:
            yield Finding("ok", topic, f"at most {amount}{unit}")
        else:
            advice = f"Raise it to {enough}{unit} or more, with `ulimit {flag}`."
            yield Finding("PROBLEM", topic, f"at most {amount}{unit}", advice)


def _memory() -> Finding:
    fields = _read("/proc/meminfo")
    amounts = [int(cap) for cap in _read("/sys/fs/cgroup/memory.max") if cap != "max"]
    if "MemAvailable:" in fields:
        amounts.append(int(fields[fields.index("MemAvailable:") + 1]) * 1024)
    if not amounts:
        return Finding("note", "memory", "unknown", "Mount /proc.")
    text = f"{min(amounts) // _MIB} MiB available; the size of /dev/shm does not matter"
    if min(amounts) < 256 * _MIB:
        return Finding("PROBLEM", "memory", text, "Free some, or raise the container's limit.")
    return Finding("ok", "memory", text)


def _variables() -> Iterator[Finding]:
    problems = _core.check_environment()
    for problem in problems:
        yield Finding("PROBLEM", "variables", problem, "Correct it, or unset it.")
    if not problems:
        # These two admit their holder, and people paste this report.
        chosen = [
            name if name in ("ALLFOLD_ID", "ALLFOLD_SECRET") else f"{name}={value}"
            for name, value in sorted(os.environ.items())
            if name.startswith("ALLFOLD_")
        ]
        yield Finding("ok", "variables", " ".join(chosen) or "no ALLFOLD_* variable is set")
