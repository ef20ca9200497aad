#!/usr/bin/env bash
# Installs the build directory $1, then uses what was installed as another project would.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
  echo "$*" >&2
  exit 1
}

try_quickstart() {
  local output
  output=$(TENSORFERRY_RUN_DIR=$work/run "$1")
  [[ $output == "2097152 bytes from prefill by shm, starting with 0.5" ]] || fail "$1 printed: $output"
}

# Moving the prefix shows that the package holds no absolute path.
cmake --install "$1" --prefix "$work/first"
mv "$work/first" "$work/prefix"

"$work/prefix/bin/tensorferry" --help >/dev/null

symbols=$(find "$work/prefix" -name libtensorferry.so -exec nm -D -C --defined-only -j {} +)
grep -q '^tensorferry::Endpoint::Send' <<<"$symbols" || fail "Endpoint::Send is not exported"
if grep -vE '^((typeinfo|typeinfo name|vtable) for )?tensorferry::[A-Z]' <<<"$symbols"; then
  fail "the symbols above are exported, but are not public"
fi

cmake -S "$(dirname "$0")/consumer" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build "$work/build"
try_quickstart "$work/build/quickstart"

PKG_CONFIG_LIBDIR=$(dirname "$(find "$work/prefix" -name tensorferry.pc)")
export PKG_CONFIG_LIBDIR
read -ra flags < <(pkg-config --cflags --libs 'tensorferry >= 0.1')
"$CXX" -std=c++20 -O2 -Wall -Wextra -Werror "$(dirname "$0")/../../docs/examples/quickstart.cc" \
  "${flags[@]}" -Wl,-rpath,"$(pkg-config --variable=libdir tensorferry)" -o "$work/quickstart"
try_quickstart "$work/quickstart"

echo "pipelines: {upper: {stages: [{name: upper, handler: build/upper}]}}" >"$work/upper.yaml"
coproc "$work/prefix/bin/tensorferry" up "$work/upper.yaml" --run-dir "$work/run" \
  --grpc-listen 127.0.0.1:0 --metrics-listen none
up=$COPROC_PID
grep -q 'every pipeline is ready' <&"${COPROC[0]}" || fail "the example stage did not start"
kill "$up"
wait "$up" || true
