# Runs checks and test suites, and keeps the counts for the closing line.
# shellcheck shell=bash

passed=0 skipped=0 failed=0 remarks=()

fail() {
  ((++failed))
  remarks+=("FAILED   $*")
  return 1
}

# step NAME COMMAND...: a preparation, which counts only if it fails.
step() {
  say "$1"
  "${@:2}" || fail "$1"
}

# check NAME COMMAND...: one check, which passes if the command does.
check() { step "$@" && ((++passed)); }

# skip NAME REASON: a check that cannot run here. CI may not do without any.
skip() {
  [[ ${CI:-} != true ]] || fail "$1: $2" || return
  ((++skipped))
  remarks+=("skipped  $1: $2")
  return 1
}

# with NAME NEED...: runs the `need` command, and skips NAME if that fails.
with() {
  # shellcheck disable=SC2154
  "${@:2}" || skip "$1" "could not install ${lacking[*]}"
}

# suite NAME REPORT COMMAND...: counts the cases in the JUnit report that the command writes.
suite() {
  local name=$1 report=$2 status=0 good=0 bad=0 left_out=0
  say "$name"
  rm -rf "${report%/*}"
  mkdir -p "${report%/*}"
  "${@:3}" || status=$?
  [[ ! -e $report ]] || read -r good bad left_out < <(python3 scripts/lib/tally.py "$report")
  ((passed += good, failed += bad, skipped += left_out))
  if ((bad)); then
    remarks+=("FAILED   $name: $bad of its tests")
  elif ((status || good + left_out == 0)); then
    fail "$name: exit status $status after $good tests"
  fi
}

conclude() {
  echo
  ((${#remarks[@]} == 0)) || printf '%s\n' "${remarks[@]}"
  echo "$passed passed, $failed failed, $skipped skipped"
  ((failed == 0))
}
