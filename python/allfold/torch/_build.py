"""Compiles the back end against the installed PyTorch, once, into a cache."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from allfold._paths import LIBEXEC, PREFIX
from allfold.torch import _log

MODULE = "_allfold_backend"
SOURCES = LIBEXEC / "torch"


class BuildError(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"allfold: cannot build the back end for PyTorch {torch.__version__}: {problem}"
        )


def build() -> Path:
    """The module's file. Of the processes that ask at once, one compiles it and the others wait."""
    module = _cache() / _fingerprint() / f"{MODULE}{sysconfig.get_config_var('EXT_SUFFIX')}"
    if module.exists():
        return module
    try:
        module.parent.mkdir(parents=True, exist_ok=True)
        with (module.parent / "lock").open("w") as lock:
            # The kernel drops this lock if its holder is killed.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not module.exists():
                _compile(module)
    except OSError as error:
        raise BuildError(f"{error}; TORCH_EXTENSIONS_DIR names another cache folder") from None
    return module


def compiler_flags() -> list[str]:
    # This import takes a second, and only a build needs it.
    from torch.utils.cpp_extension import include_paths

    return [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{PREFIX / 'include'}",
        *(f"-isystem{folder}" for folder in (*include_paths(), sysconfig.get_path("include"))),
    ]


def _cache() -> Path:
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen) / "allfold"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "allfold" / "torch"


def _fingerprint() -> str:
    """Of all that the module is made from, and of no path, so a cache may be moved."""
    digest = hashlib.sha256(f"{torch.version.git_version} {torch.version.cuda}".encode())
    digest.update(
        str((Path(torch.__file__).parent / "lib/libtorch_cpu.so").stat().st_size).encode()
    )
    headers = (PREFIX / "include" / "allfold").glob("*.hpp")
    for source in (*sorted(SOURCES.glob("*.[ch]pp")), *sorted(headers), Path(__file__)):
        digest.update(source.read_bytes())
    return f"{torch.__version__}-{digest.hexdigest()[:16]}"


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise BuildError(
            f"there is no C++ compiler called {command[0]}; install g++ 12 or later, or set CXX"
        )
    return command


def _compile(module: Path) -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        raise BuildError("it needs PyTorch 2.10 or later")
    compiler = _compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python.h is missing; install Python's headers, such as python3-dev")
    _log.info(f"building {module}")
    # A name of its own, since the compiler of a killed process may still be writing.
    unfinished = module.with_suffix(f".{os.getpid()}.part")
    command = [
        *compiler,
        *compiler_flags(),
        *("-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
        *(str(SOURCES / "all.cpp"), "-o", str(unfinished)),
        # No search path is recorded: each of these is loaded before the module is.
        str(next((PREFIX / "lib").glob("liballfold.so.*"))),
        *(f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu", "-lc10", "-ldl"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        unfinished.unlink(missing_ok=True)
        log = module.parent / "build.log"
        log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise BuildError("\n".join([f"{compiler[0]} failed; see {log}", *errors[:3]]))
    unfinished.replace(module)
