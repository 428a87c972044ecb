#!/usr/bin/env bash
# Sets itself up and runs a suite, by default core and verl. Further arguments go to pytest.
# Usage: ci/test.sh [core|verl|pretrained|gpu|gpu-vllm|gpu-verl] [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."
source ci/settings.sh
suite=${1:-all}
shift || true

isolated() { HF_HUB_OFFLINE=1 ci/loopback.sh "$bin/python" -m pytest "$@"; }
use_gpu() {
  use gpu
  "$bin/python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "this suite needs a GPU")'
}

case $suite in
  all)
    ci/test.sh core
    ci/test.sh verl
    ;;
  core)
    use core
    "$bin/ruff" check .
    "$bin/ruff" format --check .
    "$bin/mypy"
    export OMP_NUM_THREADS=1
    "$bin/pytest" -n 2 tests/core "$@"
    "$bin/pytest" -n 2 tests/kernels "$@"
    ;;
  verl)
    use verl
    # The conversion again, on the transformers that verl pins.
    isolated tests/core/test_{convert,strict_model,sync}.py tests/vllm "$@"
    isolated tests/verl "$@"
    ;;
  pretrained)
    use pretrained
    "$bin/python" tests/support/pretrained.py
    isolated tests/pretrained "$@"
    ;;
  gpu)
    use_gpu
    isolated tests/kernels "$@"
    ;;
  gpu-vllm)
    use_gpu
    # One process can hold one engine that sleeps, and a closed engine keeps memory.
    isolated --collect-only -q tests/vllm tests/gpu --ignore tests/gpu/test_verl.py "$@" | grep :: |
      HF_HUB_OFFLINE=1 xargs -d '\n' -n 1 -P "${JOBS:-4}" ci/loopback.sh "$bin/python" -m pytest -q -rP --show-capture=no
    ;;
  gpu-verl)
    use_gpu
    isolated tests/gpu/test_verl.py "$@"
    ;;
  *)
    echo "ci/test.sh: no suite named $suite; choose core, verl, pretrained, gpu, gpu-vllm or gpu-verl" >&2
    exit 2
    ;;
esac
