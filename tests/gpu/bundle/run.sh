#!/usr/bin/env bash
# Runs the GPU tests and the device benchmarks from this folder, with the libraries in it.
# GPU_DRIVER=stand-in runs them without a GPU. Arguments go to `tensorferry bench --device`.
set -uo pipefail
here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")

export GPU_DRIVER=${GPU_DRIVER:-real}
loader=()
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
limit=90
run() { timeout -k 5 "$limit" env LD_LIBRARY_PATH="$libraries" "${loader[@]}" "$here/bin/$1" "${@:2}"; }

# The host's glibc suits its driver best. The one here is for hosts whose own is too old.
if ! run tensorferry --version >/dev/null 2>&1; then
  loader=("$here/glibc/loader")
  libraries=$here/glibc:$libraries
fi

command -v nvidia-smi >/dev/null && nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
listing=$(run gpu_test --gtest_list_tests) || exit
jobs=$(($(nproc) < 8 ? $(nproc) : 8))
outcomes=$(mktemp)
trap 'rm -f "$outcomes"' EXIT

run_test() {
  local output outcome=passed
  output=$(run gpu_test --gtest_filter="$1" 2>&1) || outcome=failed
  [[ $outcome$output != passed*'[  SKIPPED ]'* ]] || outcome=skipped
  [[ $outcome == passed ]] || echo "$outcome: $1"
  [[ $outcome != failed ]] || echo "$output"
  echo "$outcome" >>"$outcomes"
}

while read -r name; do
  while (($(jobs -pr | wc -l) >= jobs)); do wait -n; done
  run_test "$name" &
done < <(awk '/^[^ ].*\.( |$)/ { suite = $1 } /^  / { print suite $1 }' <<<"$listing")
wait
count() { awk -v outcome="$1" '$0 == outcome { ++n } END { print n + 0 }' "$outcomes"; }
passed=$(count passed) skipped=$(count skipped) failed=$(count failed)
echo "Tests with the $GPU_DRIVER driver: $passed passed, $skipped skipped, $failed failed."

[[ $GPU_DRIVER != stand-in ]] || libraries=$here/stand-in:$libraries
limit=600
run tensorferry bench --device "$@" || failed=1

python=(timeout -k 5 "$limit" env PYTHONPATH="$here/python" LD_LIBRARY_PATH="$libraries" python3)
if [[ $GPU_DRIVER != real ]] || ! "${python[@]}" -c 'import pytest, tensorferry, torch'; then
  echo "Not run: the part for torch. It needs a GPU, and the bundle's version of python3 with torch and pytest."
else
  "${python[@]}" -m pytest -q -p no:cacheprovider --tb=short "$here/test_torch.py" || failed=1
  for bench in "$here"/bench_*.py; do "${python[@]}" "$bench" || failed=1; done
fi
((failed == 0 && passed > 0))
