#!/usr/bin/env bash
# Qwen3-235B-A22B on GSM8K with Megatron, on 8 nodes of 8 GPUs: verl's own script, with the flag.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER recipes/verl_megatron_235b.sh [verl overrides]
set -euo pipefail
script=${VERL_DIR:?set VERL_DIR to a checkout of verl}/examples/grpo_trainer/run_qwen3_235b_a22b_megatron.sh
data=${DATA_DIR:?set DATA_DIR to the folder of train.parquet and test.parquet}

# verl refuses the script's 64 expert ranks for a sampler of 8 GPUs. Each of the 8 holds whole experts anyway.
export VERL_USE_UV=0 ROLLOUT_EP=${ROLLOUT_EP:-1}
# verl 0.9.1 has no grad_offload: param_offload covers the gradients.
text=$(sed /megatron.grad_offload=/d "$script")
# The script leaves expert tensor parallelism at verl's default, which would split each expert over 4 ranks.
exec bash -c "$text" "$script" "data.train_files='$data/train.parquet'" "data.val_files='$data/test.parquet'" \
  actor_rollout_ref.{actor,ref}.megatron.expert_tensor_parallel_size=1 "$@" --plugin nvfp4
