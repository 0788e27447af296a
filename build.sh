#!/usr/bin/env bash
# bash build.sh        rebuild every shipped adapter against its frozen hashes, verify the ledger, render the site
# bash build.sh test   run the tests; further arguments go to pytest
set -euo pipefail
cd "$(dirname "$0")"

extras=""
if [ "${1:-}" = test ]; then extras="[dev]"; elif [ $# -gt 0 ]; then echo "Usage: bash build.sh [test]" >&2; exit 2; fi

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
wanted=$(cat pyproject.toml constraints.txt | cksum)
if [ "$(cat ".venv/installed$extras" 2>/dev/null)" != "$wanted" ]; then
  .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".$extras"
  echo "$wanted" > ".venv/installed$extras"
fi
export PATH="$PWD/.venv/bin:$PATH"

if [ -n "$extras" ]; then
  exec pytest --numprocesses auto --maxprocesses 4 "${@:2}"
fi
editledger build
editledger verify
editledger site
