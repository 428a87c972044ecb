#!/usr/bin/env bash
# As verl_vllm.sh, on a running Ray cluster of NNODES nodes (default 2). Each needs the package, VERL_DIR and DATA_DIR.
# Usage: VERL_DIR=CHECKOUT DATA_DIR=FOLDER RAY_ADDRESS=http://HEAD:8265 recipes/verl_nodes.sh [verl overrides]
set -euo pipefail
settings=("VERL_DIR=${VERL_DIR:?set VERL_DIR}" "DATA_DIR=${DATA_DIR:?set DATA_DIR}" "NNODES=${NNODES:-2}")
[[ -v MODEL_PATH ]] && settings+=("MODEL_PATH=$MODEL_PATH")
exec ray job submit --address "${RAY_ADDRESS:?set RAY_ADDRESS to the head node}" --working-dir "$(dirname "$0")" -- \
  env "${settings[@]}" bash verl_vllm.sh "$@"
