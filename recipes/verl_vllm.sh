#!/usr/bin/env bash
# Qwen3-30B-A3B on DAPO-Math-17k with responses of 8k, on 8 H100s: verl's own script, with the flag.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER recipes/verl_vllm.sh [verl overrides]
# docs/recipes.md has the memory budget.
set -euo pipefail
script=${VERL_DIR:?set VERL_DIR to a checkout of verl}/examples/grpo_trainer/run_qwen3_30b_a3b_fsdp.sh
data=${DATA_DIR:?set DATA_DIR to the folder of dapo-math-17k.parquet and aime-2024.parquet}

# The script's own uv environment lacks the plugin, and its 32,768 tokens per pass do not fit 80 GB.
export VERL_USE_UV=0
export MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-8192} PPO_MAX_TOKEN_LEN_PER_GPU=${PPO_MAX_TOKEN_LEN_PER_GPU:-10240}
# The packed model fits one GPU, where a sampler needs no all-reduce.
export ROLLOUT_TP=${ROLLOUT_TP:-1}
exec bash "$script" "data.train_files='$data/dapo-math-17k.parquet'" "data.val_files='$data/aime-2024.parquet'" \
  "$@" --plugin nvfp4
