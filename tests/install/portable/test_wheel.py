"""What scripts/wheel makes. `scripts/test wheel` installs it and the UCXs, and then runs these."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from allfold._paths import PREFIX
from net.network import Loopback, finish

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "allfold"
BINARIES = [
    path for path in PREFIX.rglob("*") if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"
]


def output_of(*command, **variables):
    return subprocess.check_output(command, text=True, env=os.environ | variables)


def test_it_is_the_portable_wheel():
    assert ROOT not in PREFIX.parents
    assert "manylinux_2_28" in importlib.metadata.distribution("allfold").read_text("WHEEL")


def test_it_has_kernels_from_turing_to_blackwell():
    cuobjdump = next(
        file.locate()
        for file in importlib.metadata.files("nvidia-cuda-cuobjdump")
        if file.name == "cuobjdump"
    )
    for library in ("lib/liballfold.so.0", "libexec/allfold/liballfold_bench.so"):
        listed = output_of(cuobjdump, "--list-elf", "--list-ptx", PREFIX / library)
        kernels = {f"{number}.cubin" for number in (75, 80, 86, 90, 100, 120)}
        assert set(re.findall(r"sm_(\d+\.\w+)", listed)) == kernels | {"120.ptx"}


def test_it_names_no_folder_of_the_machine_that_built_it():
    files = [path for path in PREFIX.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    for folder in (ROOT, CACHE):
        assert [path for path in files if os.fsencode(folder) in path.read_bytes()] == []


def test_it_shares_the_cpp_runtime_of_the_process_and_replaces_none_of_it():
    assert len(BINARIES) == 6
    for binary in BINARIES:
        imported = output_of("nm", "--dynamic", "--undefined-only", binary)
        exported = output_of("nm", "--dynamic", "--defined-only", "--demangle", binary)
        assert not re.search(r" __cxa_|exception_ptr::_M_|condition_variable::", exported)
        if binary.name != "allfold-bench":
            assert "__cxa_throw" in imported
            assert "__cxa_begin_catch" in imported
    imported = output_of("nm", "-DCu", PREFIX / "lib/liballfold.so.0")
    for function in ("current_exception", "rethrow_exception", "terminate"):
        assert f" std::{function}(" in imported


def test_exceptions_pass_to_and_from_a_program_of_the_systems_compiler(tmp_path):
    program = tmp_path / "borders"
    library = [PREFIX / "lib/liballfold.so.0", f"-Wl,-rpath,{PREFIX / 'lib'}", "-pthread"]
    source = [f"-I{PREFIX / 'include'}", HERE / "borders.cpp"]
    subprocess.run(["c++", "-std=c++20", *source, *library, "-o", program], check=True)
    assert output_of(program).split() == ["thrown", "passed", "promised", "returned", "released"]


@pytest.fixture
def only(tmp_path):
    """The variables under which a process finds the UCX from one source, and no other."""
    (tmp_path / "libucp.so.0").write_text("This hides the system's.")
    site = tmp_path / "site"
    shutil.copytree(PREFIX, site / "allfold")

    def variables(source):
        if source == "pypi":
            (site / "libucx").symlink_to(CACHE / "pypi-ucx/libucx")
        return {
            "LD_LIBRARY_PATH": "" if source == "system" else str(tmp_path),
            "CONDA_PREFIX": str(CACHE / source) if source.startswith("ucx") else "",
            "PYTHONPATH": f"{site}:{ROOT / 'tests'}",
        }

    return variables


def doctor_on_ucx(variables):
    report = output_of(sys.executable, "-m", "allfold", "doctor", **variables)
    assert "built with CUDA and with UCX" in report
    return " ".join(re.search(r"^\w+ +UCX .*(\n +.*)*", report, re.MULTILINE)[0].split())


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        ("system", "/lib"),
        ("ucx", "/ucx/lib/"),
        ("ucx-1.12", "/ucx-1.12/lib/"),
        ("pypi", "/libucx/lib/"),
    ],
)
def test_it_spans_hosts_with_any_ucx(only, hosts, source, folder):
    variables = only(source)
    assert re.match(rf"ok UCX 1\.\d+\.\d+ in \S*{folder}", doctor_on_ucx(variables))
    assert finish(hosts(2).start_ranks("aab", "add_up", **variables)) == [["6"]] * 3


@pytest.mark.parametrize(("source", "flaw"), [("none", "need UCX"), ("ucx-1.9", "is too old")])
def test_with_no_ucx_to_use_it_says_what_to_install(only, source, flaw):
    variables = only(source)
    with Loopback() as network:
        errors = [line for (line,) in finish(network.start_ranks("ab", "add_up", **variables))]
    for message in (doctor_on_ucx(variables), *errors):
        assert flaw in message
        assert "install libucx0 (Debian, Ubuntu), ucx (conda-forge) or libucx-cu13" in message
