#!/usr/bin/env bash
# Qwen3-30B-A3B on DAPO-Math-17k with responses of 8k, on 8 H100s: OpenRLHF's own DAPO script, with the flag.
# Usage: OPENRLHF_DIR=CHECKOUT recipes/openrlhf.sh [train_ppo_ray arguments]
# docs/recipes.md has the memory budget.
set -euo pipefail
examples=${OPENRLHF_DIR:?set OPENRLHF_DIR to a checkout of OpenRLHF}/examples
out=${OUTPUT_DIR:-$PWD/outputs/qwen3-30b-a3b}
changes=(
  --actor.model_name_or_path "${MODEL_PATH:-Qwen/Qwen3-30B-A3B}"
  --data.prompt_dataset "${DATASET:-OpenRLHF/dapo-math-17k}" --data.input_key prompt --data.label_key label
  --reward.remote_url "$examples/python/math_reward_func.py"
  --data.max_len 10240 --rollout.max_new_tokens 8192
  --train.dynamic_batch_enable --train.max_tokens_per_gpu 10240 --ds.adam_offload
  --vllm.num_engines 8 --vllm.tensor_parallel_size 1 # the packed model fits one GPU
  --ckpt.output_dir "$out/final" --ckpt.path "$out/checkpoints"
  "$@"
)

# The script takes no arguments, so this takes the place of its `python3 -m MODULE`.
python3() {
  local argument kept=()
  for argument in "${@:3}"; do
    case $argument in
      --algo.advantage.is_correction_enable) ;; # 0.11.2 has dropped it, and the plugin switches the correction on
      --vllm.enforce_eager) ;;                  # without CUDA graphs, kernel launches dominate decoding
      *) kept+=("$argument") ;;
    esac
  done
  nvfp4 run openrlhf "${kept[@]}" "${changes[@]}" --plugin nvfp4
}
source "$examples/scripts/train_dapo_ray_hybrid_engine.sh"
