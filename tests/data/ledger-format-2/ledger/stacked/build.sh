#!/usr/bin/env bash
# Rebuild this entry's edit and controls, and compare them with the frozen hashes: bash build.sh [OUT_DIR]
set -euo pipefail
entry=$(cd "$(dirname "$0")" && pwd)
PATH="$PATH:$entry/../../.venv/bin"
exec editledger -C "$entry/../.." build "$(basename "$entry")" ${1:+--out "$1"}
