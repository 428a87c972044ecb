#!/usr/bin/env bash
# The quickstart with verl's tool agent. Arguments go to verl.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
suite=verl
nvidia-smi -L >/dev/null 2>&1 && suite=gpu
exec "$("$root/ci/env.sh" "$suite")/bin/python" "$root/recipes/quickstart/tool_task.py" --plugin nvfp4 "$@"
