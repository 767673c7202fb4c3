#!/bin/sh
# Names everything that the build needs and this machine lacks, with a way to get it.
PYTHON=${PYTHON:-python3}
CXX=${CXX:-c++}
status=0

missing() {
  echo "moesplit needs $1." >&2
  echo "  Debian, Ubuntu: sudo apt install $2" >&2
  echo "  Fedora:         sudo dnf install $3" >&2
  echo "  macOS:          $4" >&2
  status=1
}

if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
  missing "Python 3.11 or later, which '$PYTHON' is not (PYTHON= names another)" \
    "python3 python3-venv python3-dev" "python3 python3-devel" "brew install python"
else
  "$PYTHON" -c 'import ensurepip, venv' 2>/dev/null ||
    missing "Python's venv module" python3-venv python3 "brew install python"
  [ -f "$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
    missing "Python's C headers" python3-dev python3-devel "brew install python"
fi

# CXX may be several words, such as "ccache g++".
# shellcheck disable=SC2086
$CXX -std=c++20 -fsyntax-only -x c++ - 2>/dev/null <<'CPP' ||
#include <algorithm>
#include <atomic>
#include <span>
int Use(std::span<int> values) { return ++std::atomic_ref(*std::ranges::find(values, 0)); }
CPP
  missing "a C++20 compiler, which '$CXX' is not (CXX= names another)" \
    g++ gcc-c++ "xcode-select --install"

exit $status
