#!/usr/bin/env bash
# Compiles each public header alone, and the examples, with the compiler $1 and a user's warnings.
set -euo pipefail
cd "$(dirname "$0")/../.."

"$1" -std=c++20 -Wall -Wextra -Werror -fsyntax-only -I lib/include \
  docs/examples/*.cc tests/install/designated.cc
for header in lib/include/tensorferry/*.h; do
  "$1" -std=c++20 -Wall -Wextra -Werror -fsyntax-only -I lib/include -x c++ - \
    <<<"#include <tensorferry/${header##*/}>"
done
