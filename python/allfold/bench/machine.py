"""What the figures were measured on."""

import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path


def _cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Gpu:
    name: str
    count: int
    memory_bytes: int
    mps: bool


@dataclass
class Machine:
    cpu: str = field(default_factory=_cpu_name)
    #: Those that this process may use.
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    memory_bytes: int = field(default_factory=_memory_bytes)
    system: str = field(default_factory=platform.platform)
    instruction_set: str | None = None
    gpu: Gpu | None = None
