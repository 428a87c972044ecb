#!/usr/bin/env bash
# Runs the benchmarks on one GPU and writes JSON and a plot to outputs/benchmarks.
# Usage: benchmarks/run.sh [NAME [--OPTION VALUE...]]..., where NAME is attention, expert_layer, learner_update,
# megatron_update, generation, truncation, delta_net, latent_attention, verl_step, plan_check or draft_speed.
# Each takes --help.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -z ${1:-} || -f benchmarks/$1.py ]] || { sed -n '3,5s/^# //p' benchmarks/run.sh >&2 && exit 2; }
source ci/settings.sh
use_shared_gpu
export HF_HUB_OFFLINE=1 VLLM_LOGGING_LEVEL=${VLLM_LOGGING_LEVEL:-ERROR} PYTHONUNBUFFERED=1
(($#)) || set -- attention expert_layer learner_update generation verl_step
status=0
while (($#)); do
  name=$1 options=()
  shift
  while (($#)) && [[ ! -f benchmarks/$1.py ]]; do options+=("$1") && shift; done
  ci/loopback.sh "$bin/python" "benchmarks/$name.py" "${options[@]}" || status=1
done
exit $status
