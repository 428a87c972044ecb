#!/usr/bin/env bash
# DeepSeek-V3 on DAPO-Math-17k with Megatron, on 12 nodes of 8 GPUs: verl's own script, with the flag.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER MODEL_PATH=FOLDER recipes/verl_megatron_deepseek.sh [verl overrides]
set -euo pipefail
script=${VERL_DIR:?set VERL_DIR to a checkout of verl}/examples/grpo_trainer/run_deepseek_v3_671b_megatron.sh
data=${DATA_DIR:?set DATA_DIR to the folder of dapo-math-17k.parquet and aime-2024.parquet}

export VERL_USE_UV=0 MODEL_PATH=${MODEL_PATH:?set MODEL_PATH to the BF16 weights that nvfp4 dequantize wrote}
# verl 0.9.1 has no grad_offload: param_offload covers the gradients.
text=$(sed /megatron.grad_offload=/d "$script")
exec bash -c "$text" "$script" \
  "data.train_files='$data/dapo-math-17k.parquet'" "data.val_files='$data/aime-2024.parquet'" "$@" --plugin nvfp4
