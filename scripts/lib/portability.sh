# The stage `wheel` of scripts/test: runs the tests on what scripts/wheel makes, installed outside
# the checkout, in the oldest and the newest surroundings that it is for.
# shellcheck shell=bash disable=SC2034,SC2154

need_surroundings() {
  need_newer_ucx || return
  lacking=("Pythons and other versions of UCX, with micromamba and pip")
  conda_prefix "$cache/newest-python" python pip &&
    conda_prefix "$cache/ucx-1.12" --no-deps ucx=1.12 libnuma &&
    conda_prefix "$cache/ucx-1.9" --no-deps ucx=1.9 libnuma || return
  [[ -e $cache/pypi-ucx/libucx ]] ||
    python3 -m pip install --quiet --no-deps --target "$cache/pypi-ucx" libucx-cu13
}

# wheel_for PYTHON_VERSION
wheel_for() { echo dist/allfold-*-"cp${1/./}"-*manylinux_2_28*.whl; }

# make_environment FOLDER PYTHON PACKAGE...
make_environment() {
  "$2" -m venv "$1" &&
    "$1/bin/python" -m pip install --quiet "$(wheel_for 3.12)" pytest pytest-timeout hypothesis "${@:3}"
}

# As on RHEL 8: the Python in FOLDER gets glibc 2.28, and the oldest C++ library that the tag allows.
make_old_environment() {
  local tools=$cache/wheel
  local glibc=$tools/compiler/x86_64-conda-linux-gnu/sysroot/lib64
  make_environment "$1" "$tools/python-3.12/bin/python" libucx-cu12 || return
  cp --remove-destination "$tools/python-3.12/bin/python" "$1/bin/python"
  "$tools/compiler/bin/patchelf" --set-interpreter "$glibc/ld-linux-x86-64.so.2" --force-rpath \
    --set-rpath "$glibc:$tools/old-libstdcxx/lib:$tools/python-3.12/lib" "$1/bin/python" &&
    "$1/bin/python" -c 'import allfold, os
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
assert "libstdc++.so.6.0.24" in open("/proc/self/maps").read()'
}

# test_wheel NAME PYTHON ARGUMENT...
test_wheel() {
  suite "The wheel, $1: ${*:3}" "$reports/wheel-$1/pytest.xml" \
    "$2" -m pytest -q --junit-xml="$reports/wheel-$1/pytest.xml" "${@:3}"
}

# test_portability FOLDER PYTHON_VERSION: the version is that of the wheel for python3.
test_portability() {
  local -x PYTHONPATH=
  local common=(tests/python tests/keyed tests/c_api)
  step "Install on the newest Python" \
    make_environment "$1/new" "$cache/newest-python/bin/python" nvidia-cuda-cuobjdump &&
    test_wheel newest "$1/new/bin/python" tests/install/portable "${common[@]}"
  step "Install on glibc 2.28" make_old_environment "$1/old" &&
    test_wheel oldest "$1/old/bin/python" "${common[@]}" tests/net/test_networks.py \
      -k 'not without_ucx'
  step "Install beside PyTorch" \
    python3 -m pip install --quiet --no-deps --target "$1/torch" "$(wheel_for "$2")" &&
    PYTHONPATH=$1/torch test_wheel pytorch python3 \
      tests/pytorch tests/python/test_buffers.py tests/net/test_launchers.py
}
