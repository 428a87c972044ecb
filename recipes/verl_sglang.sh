#!/usr/bin/env bash
# As verl_vllm.sh, with SGLang as the sampler.
set -euo pipefail
export EXPERIMENT_NAME=${EXPERIMENT_NAME:-qwen3_30b_a3b_sglang_fsdp}
exec "$(dirname "$0")/verl_vllm.sh" actor_rollout_ref.rollout.name=sglang "$@"
