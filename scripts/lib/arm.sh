# The stage `arm` of scripts/test: cross-compiles for aarch64, and runs tests under qemu-user. That
# shows the results' bits, but neither speed nor memory ordering, which is the host's.
# shellcheck shell=bash disable=SC2034,SC2154

arm_root=$cache/arm64
arm_python=$arm_root/usr/bin/python-in-qemu
# The oldest kind of processor, so that no newer instruction goes unnoticed.
in_qemu=(qemu-aarch64 -cpu cortex-a53 -L "$arm_root")

# unpack_for_arm PACKAGE...: unpacks Debian's arm64 packages, and those that they need, into
# $arm_root. The system's own lists of packages stay as they are.
unpack_for_arm() {
  local state=$arm_root/apt package
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Dir::State="$state" -o Dir::State::status=/dev/null
    -o Dir::Cache="$state" -o Debug::NoLocking=1)
  mkdir -p "$state"/{lists,archives}/partial && "${apt[@]}" update &&
    "${apt[@]}" install -y --download-only --no-install-recommends "$@" || return
  for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$arm_root" || return; done
  rm -rf "$state"
}

# A script, so that the processes that Python starts run in qemu too.
make_arm_python() {
  local version
  printf '#!/usr/bin/env bash\nexec %s\n' \
    "${in_qemu[*]@Q} -0 ${arm_python@Q} ${arm_root@Q}/usr/bin/python3 \"\$@\"" >"$arm_python"
  chmod +x "$arm_python"
  version=$("$arm_python" -c 'import sysconfig; print(sysconfig.get_python_version())') &&
    python3 -m pip install --quiet --python-version "$version" --only-binary :all: \
      --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
      --target "$arm_root/usr/lib/python3/dist-packages" "$@"
}

need_arm() {
  need aarch64-linux-gnu-g++:g++-aarch64-linux-gnu qemu-aarch64:qemu-user cmake:cmake \
    ninja:ninja-build python3:python3 has_pip:python3-pip || return
  lacking=("Python, GoogleTest and UCX for arm64, with apt-get and pip")
  [[ ! -e $arm_root/complete ]] || return 0
  say "Installing into $arm_root: ${lacking[*]}"
  rm -rf "$arm_root"
  unpack_for_arm python3 libpython3-dev libgtest-dev libucx-dev libstdc++6 &&
    make_arm_python nanobind numpy ml_dtypes pytest pytest-timeout && touch "$arm_root/complete"
}

# build_for_arm TARGET...
build_for_arm() {
  build arm "${strict[@]}" -DALLFOLD_PYTHON=ON -DALLFOLD_CUDA=OFF \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$arm_root" \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY}=ONLY -DPython_EXECUTABLE="$arm_python" -- "$@"
}

# gtest_on_arm PROGRAM ARGUMENT...
gtest_on_arm() {
  local report=$reports/arm-$1/gtest.xml
  suite "$1 on aarch64" "$report" \
    "${in_qemu[@]}" "build/arm/tests/bin/$1" --gtest_brief=1 --gtest_output="xml:$report" "${@:2}"
}

# pytest_on_arm ARGUMENT...
pytest_on_arm() {
  local report=$reports/arm-python/pytest.xml
  suite "The stored hashes on aarch64" "$report" env PYTHONPATH="$PWD/build/arm/python" \
    "$arm_python" -m pytest -q -p no:cacheprovider --junit-xml="$report" "$@"
}
