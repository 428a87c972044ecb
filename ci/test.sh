#!/usr/bin/env bash
# Sets itself up and runs a suite, by default those that `all` lists below. Further arguments go to pytest.
# Usage: ci/test.sh [SUITE] [PYTEST ARGUMENTS]. docs/development.md lists the suites.
# With a path or -k, only the tests that it names run.
# GPU suites that are named together run side by side, and gpu-all runs them all with the quickstart.
set -euo pipefail
cd "$(dirname "$0")/.."
source ci/settings.sh
set -- "${@/#.\/tests\//tests/}"
suite=all
[[ ${1:--} == -* || $1 == tests/* ]] || { suite=$1 && shift; }
path= selection=
for argument in "$@"; do
  [[ $argument != tests/* ]] || path=$argument
  [[ $argument != -k* ]] || selection=1
done

tolerant() {
  local status=0
  "$@" || status=$?
  # A suite has several runs of pytest, and -k need not match in each. pytest then exits with 5.
  [[ $status == 5 && $selection && ! $path ]] || return $status
}
isolated() { HF_HUB_OFFLINE=1 tolerant ci/loopback.sh "$bin/python" -m pytest "$@"; }
# The tests of the package alone start no server, and those of installing need the package index.
online() { OMP_NUM_THREADS=1 tolerant "$bin/pytest" "$@"; }
lint() {
  "$bin/ruff" check .
  "$bin/ruff" format --check .
  "$bin/lint-imports" --no-cache --no-logo
}
usual() { OMP_NUM_THREADS=1 isolated -m "not extended" "$@"; }
quick() {
  local slow=(tests/core/test_{kernels_compile,diagnose,doctor,two_ranks,packaging,export_safety}.py)
  online -n 2 -m "not extended" tests/core "${slow[@]/#/--ignore=}" "$@"
}
use_gpu() {
  nvidia-smi -L >/dev/null 2>&1 || { echo "ci/test.sh: this suite needs a GPU" >&2 && exit 1; }
  use_shared_gpu
  "$bin/python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch cannot use this GPU")'
  # The lock of benchmarks/gpu_lock.py.
  mkdir -p outputs && exec 8>>outputs/gpu.lock && flock --shared 8
}

if [[ $path && $suite != gpu* && $suite != quickstart && $suite != blackwell ]]; then
  IFS=/ read -r _ folder _ <<<"$path"
  case $suite:$folder in
    extended:vllm | extended:verl) use extended ;;
    all:kernels | extended:kernels | fast:*) use core ;;
    all:vllm) use verl ;;
    all:* | extended:*) use "$folder" ;;
    latest:sglang) use latest-sglang ;;
    *) use "$suite" ;;
  esac
  [[ $suite != pretrained && $folder != pretrained ]] || "$bin/python" tests/support/pretrained.py
  [[ $suite == extended ]] && marks=extended || marks="not extended"
  [[ $folder == core ]] && runner=online || runner=isolated
  OMP_NUM_THREADS=1 $runner -m "$marks" "$@"
  exit
fi

case $suite in
  all)
    for name in core verl openrlhf sglang vendors megatron; do ci/env.sh $name >/dev/null; done
    # An engine's start-up mostly keeps one core busy, so two suites run at a time. Each prints its output as it ends.
    printf '%s\n' verl core sglang openrlhf megatron vendors |
      xargs -P 2 -I SUITE bash -c 'output=$(ci/test.sh "$@" 2>&1); status=$?; echo "$output"; ((!status))' _ SUITE "$@"
    ;;
  fast)
    use core
    [[ $selection ]] || lint
    quick "$@"
    ;;
  oldest)
    use oldest
    "$bin/python" -m compileall -q nvfp4_plugins
    quick "$@"
    ;;
  core)
    use core
    [[ $selection ]] || lint
    [[ $selection ]] || "$bin/mypy"
    online -n 2 -m "not extended" tests/core "$@"
    online -n 2 -m "not extended" tests/kernels "$@"
    ;;
  verl)
    use verl
    # The conversion again, on the transformers that verl pins.
    usual tests/core/test_{convert,families,strict_model,sync,replay,patching,versions}.py tests/vllm "$@"
    usual tests/verl "$@"
    ;;
  openrlhf)
    use openrlhf
    # INT4 needs compressed-tensors, and a transformers that loads packed experts to compare with.
    usual tests/core/test_{patching,dequantize_int4}.py tests/openrlhf "$@"
    usual tests/vllm/test_{engine,patched}.py -k "qwen3 or patch" "$@"
    ;;
  sglang)
    use sglang
    usual tests/core/test_patching.py tests/sglang "$@"
    ;;
  vendors)
    use vendors
    usual tests/vendors "$@"
    ;;
  megatron)
    use megatron
    usual tests/megatron -k "not (test_layer and two_ranks)" "$@"
    ;;
  extended)
    export OMP_NUM_THREADS=1
    use core
    online -m extended tests/core "$@"
    online -m extended tests/kernels "$@"
    use extended
    isolated -m extended tests/vllm tests/verl "$@"
    use openrlhf
    isolated -m extended tests/openrlhf "$@"
    use sglang
    isolated -m extended tests/sglang "$@"
    use sglang-alone
    usual tests/sglang/test_{engine,commands}.py -k "strict_gap or own_model or doctor" "$@"
    usual tests/core/test_export_across_releases.py "$@"
    use megatron
    isolated -m extended tests/megatron "$@"
    use megatron-latest
    isolated tests/megatron/test_{layer,strict}.py "$@"
    ;;
  latest)
    for name in latest verl-main; do
      use $name
      usual tests/core/test_{convert,strict_model,patching,dequantize,dequantize_int4,export,export_across_releases}.py "$@"
      usual tests/vllm "$@"
      use $name-sglang
      usual tests/core/test_{patching,export_across_releases}.py tests/sglang/test_{engine,commands}.py "$@"
      OMP_NUM_THREADS=1 isolated tests/sglang/test_windows.py -k bf16 "$@"
    done
    ;;
  pretrained)
    use pretrained
    "$bin/python" tests/support/pretrained.py
    isolated tests/pretrained "$@"
    ;;
  gpu | gpu-vllm | gpu-verl | gpu-sglang | gpu-openrlhf | gpu-megatron | gpu-nccl | quickstart | gpu-all)
    use_gpu
    suites=("$suite")
    while [[ ${1:-} == gpu* || ${1:-} == quickstart ]]; do suites+=("$1") && shift; done
    [[ $suite != gpu-all ]] || suites=()
    "$bin/python" ci/gpu_suites.py "${suites[@]}" -- "$@"
    ;;
  blackwell)
    use_gpu
    "$bin/python" -c 'import sys, torch; sys.exit(0 if torch.cuda.get_device_capability()[0] >= 10 else "this suite needs Blackwell")'
    isolated tests/kernels tests/blackwell/test_native.py "$@"
    # The vendors' compiled libraries are where the user trains, and in none of our environments.
    if python3 -c 'import importlib.metadata as m; m.version("nvfp4-plugins")' 2>/dev/null; then
      python3 -m pytest tests/blackwell/test_vendors.py "$@"
    else
      echo "The vendors' kernels were NOT checked: for that, activate the environment in which you train with the plugin"
    fi
    ;;
  *)
    echo "ci/test.sh: no suite named $suite; docs/development.md lists them" >&2
    exit 2
    ;;
esac
