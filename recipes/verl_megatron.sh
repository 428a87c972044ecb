#!/usr/bin/env bash
# Qwen3-30B-A3B on DAPO-Math-17k with Megatron, on 8 H100s: verl's own script, with the flag.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER recipes/verl_megatron.sh [verl overrides]
# docs/recipes.md has the memory budget.
set -euo pipefail
script=${VERL_DIR:?set VERL_DIR to a checkout of verl}/examples/grpo_trainer/run_qwen3_30b_a3b_megatron.sh
data=${DATA_DIR:?set DATA_DIR to the folder of dapo-math-17k.parquet and aime-2024.parquet}

# Experts stay whole, so the 4 ranks of a pipeline stage each hold a quarter of them.
export VERL_USE_UV=0 ACTOR_EP=${ACTOR_EP:-4} PPO_MAX_TOKEN_LEN_PER_GPU=${PPO_MAX_TOKEN_LEN_PER_GPU:-10240}
# The packed model fits one GPU, and the script's split of the sampler's experts is one that verl refuses for vLLM.
export ROLLOUT_TP=${ROLLOUT_TP:-1} GEN_MOE_TP=${GEN_MOE_TP:-1} GEN_MOE_EP=${GEN_MOE_EP:-1}
# verl 0.9.1 has no grad_offload: param_offload covers the gradients.
text=$(sed /megatron.grad_offload=/d "$script")
exec bash -c "$text" "$script" \
  "data.train_files='$data/dapo-math-17k.parquet'" "data.val_files='$data/aime-2024.parquet'" \
  actor_rollout_ref.{actor,ref}.megatron.expert_tensor_parallel_size=1 "$@" --plugin nvfp4
