#!/usr/bin/env bash
# Qwen3.5-35B-A3B with Megatron, on 8 GPUs: verl's own script, with the flag. Strict needs prompts without images.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER recipes/verl_megatron_qwen3_5.sh [verl overrides]
set -euo pipefail
script=${VERL_DIR:?set VERL_DIR to a checkout of verl}/examples/grpo_trainer/run_qwen3_5_35b_megatron.sh
data=${DATA_DIR:?set DATA_DIR to the folder of train.parquet and test.parquet}

export VERL_USE_UV=0 HF_MODEL_PATH=${MODEL_PATH:-Qwen/Qwen3.5-35B-A3B}
# verl 0.9.1 has no grad_offload: param_offload covers the gradients.
text=$(sed /megatron.grad_offload=/d "$script")
exec bash -c "$text" "$script" "data.train_files='$data/train.parquet'" "data.val_files='$data/test.parquet'" \
  actor_rollout_ref.actor.megatron.vanilla_mbridge=False "$@" --plugin nvfp4
