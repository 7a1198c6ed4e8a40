"""Each way of installing gives something that works outside the checkout. None needs a network."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# With the same flags and the same depth of folder as scripts/test, ccache has every object already.
STRICT = "-DALLFOLD_WERROR=ON"
BUILD_FOLDER = "build/install"
PROGRAM = """
import numpy, allfold
with allfold.init(device="cpu") as comm:
    values = numpy.full(3, comm.rank + 1.0)
    comm.allreduce(values, values, allfold.SUM)
    print(allfold.__file__, values)
"""

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def run(tmp_path):
    """Runs a command in an empty folder, with nothing that leads back to the checkout."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, **variables):
        result = subprocess.run(
            [str(word) for word in command],
            cwd=tmp_path,
            env={**inherited, "TMPDIR": str(tmp_path), "CMAKE_ARGS": STRICT, **variables},
            stdout=subprocess.PIPE,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment that borrows the dependencies of this one."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    borrowed = [*site.getsitepackages(), *(path for path in sys.path if path.endswith("-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return folder


def pip_install(run, environment, source):
    offline = ["--no-index", "--no-build-isolation", "--ignore-installed", "--no-deps"]
    command = [environment / "bin/python", "-m", "pip", "install", *offline, source]
    run(*command, SKBUILD_BUILD_DIR=BUILD_FOLDER, CCACHE_BASEDIR=environment.parent)


def assert_package_works(run, environment):
    allfold = environment / "bin/allfold"
    output = run(allfold, "run", "-n", "2", environment / "bin/python", "-c", PROGRAM)
    assert output.count(str(environment)) == output.count("[3. 3. 3.]") == 2


def assert_pytorch_finds_the_back_end(run, environment):
    program = """
import sys, torch, torch.distributed as dist
dist.init_process_group("allfold", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
print(dist.group.WORLD.name(), sys.modules["_allfold_torch"].__file__)
"""
    assert f"allfold {environment}" in run(environment / "bin/python", "-c", program)


def assert_vllm_would_find_the_plug_in(run, environment):
    program = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["allfold"].load()()
assert not {"allfold", "vllm"} & sys.modules.keys()
print(sys.modules["_allfold_vllm"].__file__)
"""
    assert str(environment) in run(environment / "bin/python", "-c", program)


def build_example(run, language, prefix):
    source = ROOT / "examples" / language
    run("cmake", "-S", source, "-B", language, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", language)
    return f"{language}/average"


def test_a_wheel_built_from_the_source_archive(run, environment, tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT]
    run(*command, SKBUILD_BUILD_DIR=BUILD_FOLDER, CCACHE_BASEDIR=tmp_path)
    (wheel,) = tmp_path.glob("dist/*.whl")
    pip_install(run, environment, wheel)
    assert_package_works(run, environment)

    (package,) = environment.glob("lib/python*/site-packages/allfold")
    allfold = environment / "bin/allfold"
    assert run(allfold, "nccl-path") == f"{package.resolve()}/lib/allfold/libnccl.so.2\n"
    assert "hierarchical" in run(allfold, "plan", "-n", "4", "--hosts", "2")
    assert_pytorch_finds_the_back_end(run, environment)
    assert_vllm_would_find_the_plug_in(run, environment)
    for language, *options in (["cpp"], ["c", "--nccl"]):
        example = build_example(run, language, package)
        output = run(allfold, "run", "-n", "4", *options, example, ALLFOLD_DEVICE="cpu")
        assert output.count("of 4: the average is 1.5\n") == 4


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url(run, environment):
    pip_install(run, environment, f"git+{ROOT.as_uri()}")
    assert_package_works(run, environment)


def test_cmake_install(run, tmp_path):
    folder = ROOT / BUILD_FOLDER
    run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", STRICT)
    run("cmake", "--build", folder)
    run("cmake", "--install", folder, "--prefix", "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    for language in ("cpp", "c"):
        output = run(build_example(run, language, moved), ALLFOLD_DEVICE="cpu")
        assert output == "rank 0 of 1: the average is 0\n"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no CUDA toolkit")
def test_a_build_that_finds_no_gpu_is_for_several(run, tmp_path):
    """`scripts/test` narrows the other builds with CUDAARCHS."""
    (tmp_path / "nvidia-smi").symlink_to(shutil.which("false"))
    configure = ["env", "-u", "CUDAARCHS", "cmake", "-S", ROOT, "-B", "build", "-G", "Ninja"]
    output = run(*configure, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert " for 80-real;90" in output
