# Finds tools, and installs those that are missing. With nothing missing it uses no network.
# Source it from the repository's root.
# shellcheck shell=bash

say() { printf '==> %s\n' "$*"; }

have_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU'; }

# present NAME: whether a command exists, or a shell function that tests for something succeeds.
present() {
  if declare -F "$1"; then "$1"; else command -v "$1"; fi
} >/dev/null 2>&1

# install_lacking INSTALLER DESCRIPTION: installs the packages in `lacking`, unless that failed before.
install_lacking() {
  ((${#lacking[@]})) || return 0
  [[ ${unavailable:-} != *"<${lacking[*]}>"* ]] || return
  say "Installing $2: ${lacking[*]}"
  "$1" "${lacking[@]}" || { unavailable+="<${lacking[*]}>" && return 1; }
}

apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=1)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  [[ -v apt_is_updated ]] || "${apt[@]}" update || true
  apt_is_updated=1
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# need NAME:PACKAGE...: installs each Debian PACKAGE whose NAME is not present.
# Fails if any is still absent, and leaves those packages in `lacking`.
need() {
  local entry
  lacking=()
  for entry; do present "${entry%:*}" || lacking+=("${entry##*:}"); done
  install_lacking apt_install "with apt-get"
}

# Prints the Python packages among the arguments, each NAME or NAME==VERSION, that python3 lacks.
missing_python_packages() {
  python3 - "$@" <<'PYTHON'
import sys
from importlib import metadata
for wanted in sys.argv[1:]:
    name, _, version = wanted.partition("==")
    if not any(version in ("", found.version) for found in metadata.distributions(name=name)):
        print(wanted)
PYTHON
}

# Makes .venv on top of python3, so that what is installed already need not be fetched again.
make_venv() {
  local inherited
  inherited=$(python3 -c 'import site
print(site.getusersitepackages(), *site.getsitepackages(), sep="\n")')
  python3 -m venv --without-pip .venv || return
  PATH=$PWD/.venv/bin:$PATH
  echo "$inherited" >"$(python3 -c 'import site; print(site.getsitepackages()[0])')/inherited.pth"
}

pip_install() {
  [[ -e .venv/bin/python3 ]] || make_venv || return
  python3 -m pip install --quiet --retries 1 "$@"
}

has_pip() { python3 -m pip --version; }

# need_python PACKAGE...: installs into .venv the packages that python3 lacks. Fails as `need` does.
need_python() {
  need python3:python3 has_pip:python3-pip || return
  mapfile -t lacking < <(missing_python_packages "$@")
  install_lacking pip_install "with pip into .venv"
}

has_python_headers() {
  [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]
}

# need_python_build PACKAGE...: what building and importing the Python package takes, and these.
need_python_build() {
  need c++:g++ cmake:cmake ninja:ninja-build && need_python nanobind numpy ml_dtypes "$@" &&
    need has_python_headers:python3-dev
}

# conda_prefix FOLDER ARGUMENT...: makes FOLDER hold these packages from conda-forge.
conda_prefix() {
  [[ ! -e $1/asked-for || $(<"$1/asked-for") != "${*:2}" ]] || return 0
  say "Installing with micromamba into $1: ${*:2}"
  micromamba create --quiet --yes --override-channels -c conda-forge -p "$@" &&
    echo "${*:2}" >"$1/asked-for"
}

# build FOLDER CMAKE_ARGUMENT... [-- TARGET...]: configures and builds build/FOLDER.
build() {
  local folder=build/$1 options=()
  shift
  while (($#)) && [[ $1 != -- ]]; do options+=("$1") && shift; done
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING --no-warn-unused-cli \
    -DPython_EXECUTABLE="$(command -v python3)" "${options[@]}" >/dev/null &&
    cmake --build "$folder" --parallel "$jobs" --target "${2:-all}" "${@:3}"
}

# shellcheck disable=SC2034
cache=${XDG_CACHE_HOME:-$HOME/.cache}/allfold
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
[[ ! -e .venv/bin/python3 ]] || PATH=$PWD/.venv/bin:$PATH
