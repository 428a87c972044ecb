# Sourced by the tests and the benchmarks: no telemetry, servers on loopback, and `use ENVIRONMENT` to set $bin.
export VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
unset PYTHONDONTWRITEBYTECODE

use() { bin=$(ci/env.sh "$1")/bin; }
use_shared_gpu() {
  use gpu
  export PYTHONPATH=$PWD/ci/shared_gpu${PYTHONPATH:+:$PYTHONPATH}
}
