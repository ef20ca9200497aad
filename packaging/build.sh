#!/usr/bin/env bash
# Builds a wheel in dist/ for each version of Python given, and prints its path. `./dev wheel` runs it.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
root=$(dirname "$here")
work=$root/build/wheel
toolchain=$work/toolchain

create() { micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >&2; }

if ! cmp -s "$here/toolchain.yaml" "$toolchain/toolchain.yaml"; then
  rm -rf "$toolchain" "$work/cmake"
  create "$toolchain" --file "$here/toolchain.yaml"
  cp "$here/toolchain.yaml" "$toolchain"
fi

# The build's requirements stay at fixed paths, and every Python shares one CMake directory and one
# copy of the CUDA headers. So only the extension module is compiled again for each.
python -c 'import sys, tomli; print(*tomli.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
  <"$root/pyproject.toml" >"$work/requirements.txt"
grep ^nvidia "$work/requirements.txt" | uv pip install --quiet --target "$work/cuda" --requirements - >&2

rm -rf "$work/plain"
for version; do
  python=$work/python$version/bin/python
  [[ -x $python ]] || create "$work/python$version" "python=$version"
  uv pip install --quiet --python "$python" --requirements "$work/requirements.txt" >&2
  rm -f "$work/cmake/CMakeCache.txt" # It remembers the last Python.
  # Only protobuf's own CMake package knows that it needs Abseil. Without NDEBUG, their headers
  # check themselves at every call.
  micromamba run --prefix "$toolchain" \
    uv build --wheel --no-build-isolation --python "$python" --out-dir "$work/plain" "$root" \
    -C build-dir="$work/cmake" \
    -C cmake.define.CMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG -include $here/newer_glibc.h" \
    -C cmake.define.CMAKE_FIND_PACKAGE_PREFER_CONFIG=ON \
    -C cmake.define.TENSORFERRY_CUDA_INCLUDE_DIR="$work/cuda/nvidia/cu13/include" >&2
done

python "$here/vendor.py" "$toolchain" "$root/dist" "$work"/plain/*.whl
