#!/usr/bin/env bash
# Trains a small MoE with verl's GRPO and the plugin, on the GPU if there is one. Arguments go to verl.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
suite=verl
nvidia-smi -L >/dev/null 2>&1 && suite=gpu
exec "$("$root/ci/env.sh" "$suite")/bin/python" "$root/recipes/quickstart/run.py" --plugin nvfp4 "$@"
