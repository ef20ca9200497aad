#!/usr/bin/env bash
# Runs the GPU tests and the device benchmark from this folder, with the libraries in it.
# GPU_DRIVER=stand-in runs them without a GPU. Arguments go to `tensorferry bench --device`.
set -uo pipefail
here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")

export GPU_DRIVER=${GPU_DRIVER:-real}
loader=()
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
run() { timeout 600 env LD_LIBRARY_PATH="$libraries" "${loader[@]}" "$here/bin/$1" "${@:2}"; }

# The host's glibc suits its driver best. The one here is for hosts whose own is too old.
if ! run tensorferry --version >/dev/null 2>&1; then
  loader=("$here/glibc/loader")
  libraries=$here/glibc:$libraries
fi

command -v nvidia-smi >/dev/null && nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
listing=$(run gpu_test --gtest_list_tests) || exit
passed=0 skipped=0 failed=0
while read -r name; do
  if ! output=$(run gpu_test --gtest_filter="$name" 2>&1); then
    printf 'FAILED %s\n%s\n' "$name" "$output"
    ((++failed))
  elif [[ $output == *'[  SKIPPED ]'* ]]; then
    echo "skipped $name"
    ((++skipped))
  else
    ((++passed))
  fi
done < <(awk '/^[^ ].*\.( |$)/ { suite = $1 } /^  / { print suite $1 }' <<<"$listing")
echo "Tests with the $GPU_DRIVER driver: $passed passed, $skipped skipped, $failed failed."

[[ $GPU_DRIVER != stand-in ]] || libraries=$here/stand-in:$libraries
run tensorferry bench --device "$@" && ((failed == 0 && passed > 0))
