#!/usr/bin/env bash
# Installs KServe's client and perf_analyzer, and tries them on a gateway. Arguments go to pytest.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
export CLIENTS=$root/build/clients
uv=$root/build/venv/bin/uv

"$uv" venv --quiet --allow-existing --python "$root/build/venv/bin/python" "$CLIENTS/venv"
install=("$uv" pip install --quiet --python "$CLIENTS/venv/bin/python")
"${install[@]}" kserve pytest
# It needs a newer glibc than Debian 12's, so it runs on conda-forge's.
"${install[@]}" --no-deps --python-platform x86_64-manylinux_2_38 --target "$CLIENTS/perf" perf-analyzer==2.60.0
[[ -d $CLIENTS/glibc ]] ||
  micromamba create --quiet --yes --prefix "$CLIENTS/glibc" --channel conda-forge sysroot_linux-64=2.39 libstdcxx

PYTHONPATH=$root/build/release/python exec "$CLIENTS/venv/bin/python" -m pytest "$root/tests/clients" "$@"
