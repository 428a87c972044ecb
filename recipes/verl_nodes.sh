#!/usr/bin/env bash
# As verl_vllm.sh, on a running Ray cluster of NNODES nodes (default 2). Each needs the package, VERL_DIR and DATA_DIR,
# and all must share OUTPUT_DIR. docs/recipes.md says which variables reach the job.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER OUTPUT_DIR=FOLDER RAY_ADDRESS=http://HEAD:8265 recipes/verl_nodes.sh [verl overrides]
set -euo pipefail
refuse() { echo "verl_nodes.sh: $1" >&2 && exit 2; }
[[ -n ${RAY_ADDRESS:-} ]] || refuse "set RAY_ADDRESS to the head node"

# Ray runs each node's processes in a temporary folder of that node, where a relative path would lead.
for name in VERL_DIR DATA_DIR; do
  [[ ${!name:-} == /* ]] || refuse "set $name to an absolute path that every node has"
done
[[ ${MODEL_PATH:-/} == /* || ! -e $MODEL_PATH ]] || refuse "set MODEL_PATH to an absolute path that every node has"
checkpoints=${OUTPUT_DIR:-} overrides=()
[[ -z $checkpoints ]] ||
  overrides=("trainer.default_local_dir='${checkpoints//\'/\\\'}/\${trainer.project_name}/\${trainer.experiment_name}'")
for argument in "$@"; do
  [[ $argument =~ ^\+*trainer\.default_local_dir=[\'\"]?(.*) ]] && checkpoints=${BASH_REMATCH[1]}
done
[[ $checkpoints == /* ]] ||
  refuse "set OUTPUT_DIR, or trainer.default_local_dir, to an absolute path that all nodes share: checkpoints go there"

job=$(mktemp -d)
trap 'rm -r "$job"' EXIT
mkdir "$job/files"
cp "$(dirname "$0")/verl_vllm.sh" "$job/files"

# What verl_vllm.sh and verl's script read. Ray's own quoting of a command does not survive the shell that runs it, so
# the command travels as a file.
NNODES=${NNODES:-2}
for name in VERL_DIR DATA_DIR MODEL_PATH NNODES NGPUS_PER_NODE TRAIN_BATCH_SIZE PPO_MINI_BATCH_SIZE MAX_PROMPT_LENGTH \
  MAX_RESPONSE_LENGTH PPO_MAX_TOKEN_LEN_PER_GPU ACTOR_LR KL_LOSS_COEF ENTROPY_COEFF ROLLOUT_TP ROLLOUT_GPU_MEM_UTIL \
  ROLLOUT_N TOTAL_EPOCHS SAVE_FREQ TEST_FREQ PROJECT_NAME EXPERIMENT_NAME; do
  [[ ! -v $name ]] || printf 'export %s=%q\n' "$name" "${!name}"
done >"$job/files/job.sh"
printf '%q ' exec bash verl_vllm.sh "${overrides[@]}" "$@" >>"$job/files/job.sh"

# The libraries' variables must also reach the workers. They go in a file, which keeps tokens out of `ps`.
python3 - >"$job/runtime_env.json" <<'PYTHON'
import json, os

prefixes = "HF_", "WANDB_", "NCCL_", "TORCH_", "PYTORCH_", "TRITON_", "VLLM_", "VERL_", "NVFP4_"
names = {name for name in os.environ if name.startswith(prefixes)} - {"VERL_DIR", "VLLM_HOST_IP"}
names |= set(os.environ.get("FORWARD_VARIABLES", "").replace(",", " ").split()) & set(os.environ)
# verl passes some of these to ray.init as well, which Ray would otherwise refuse as a conflict.
variables = {name: os.environ[name] for name in names} | {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}
print(json.dumps({"env_vars": variables}, ensure_ascii=False))
PYTHON
ray job submit --address "$RAY_ADDRESS" --runtime-env "$job/runtime_env.json" --working-dir "$job/files" -- bash job.sh
