# Sourced by the tests and the benchmarks: no telemetry, servers on loopback, and `use ENVIRONMENT` to set $bin.
export VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
unset PYTHONDONTWRITEBYTECODE

use() {
  bin=$(ci/env.sh "$1")/bin
  # These need libraries that the packs leave out.
  if [[ -f $bin/../offline ]]; then
    export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0 VLLM_USE_V2_MODEL_RUNNER=0
    export SGLANG_IS_FLASHINFER_AVAILABLE=false SGLANG_ENABLE_JIT_DEEPGEMM=0 SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1
  fi
}
