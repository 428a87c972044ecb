#!/usr/bin/env bash
# Packs the trainers and engines into .hosts/ for a GPU machine without a network. Usage: ci/pack_hosts.sh [PACK...], as named in ci/offline/packs.toml
set -euo pipefail
cd "$(dirname "$0")/.."
"$(ci/env.sh core)/bin/python" ci/offline/pack.py "$(ci/env.sh uv)/bin/uv" "$@"
