#!/usr/bin/env bash
# Builds a suite's pinned environment if need be, and prints its folder. Usage: ci/env.sh NAME
set -euo pipefail
cd "$(dirname "$0")/.."
name=${1:?usage: ci/env.sh NAME, where NAME is gpu or that of a file in ci/requirements}
if [[ $name == gpu ]]; then
  [[ -f .venvs/gpu/offline ]] || compgen -G '.hosts/*.tar.xz' >/dev/null && exec ci/offline/unpack.sh
  name=verl
fi
shopt -s nullglob
venv=$PWD/.venvs/$name

build_uv() {
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install -q uv
}

build_pinned() {
  local uv options=() python='>=3.11,<3.13'
  uv=$(ci/env.sh uv)/bin/uv
  [[ -f ci/requirements/$name.overrides.txt ]] && options=(--overrides "ci/requirements/$name.overrides.txt")
  # The quickstart and the gpu suites use verl's environment, so that one stays whole.
  [[ $name == verl ]] || options+=(--excludes ci/requirements/gpu-only.txt)
  # Megatron needs 3.12, which pyenv hides unless it is asked for.
  [[ $name == megatron* || $name == vendors ]] && python=3.12 && local -x PYENV_VERSION=3.12
  [[ $name == oldest ]] && python=3.10 && local -x PYENV_VERSION=3.10
  echo "Installing the $name environment into $venv"
  "$uv" venv -q --clear --python "$python" "$venv"
  "$uv" pip install -q --python "$venv" -r "ci/requirements/$name.txt" "${options[@]}" -e .
  [[ ! -f ci/requirements/$name.bare.txt ]] ||
    "$uv" pip install -q --python "$venv" --no-deps -r "ci/requirements/$name.bare.txt"
}

case $name in
  uv) build=build_uv inputs=(/dev/null) ;;
  *)
    [[ -f ci/requirements/$name.txt ]] || { echo "ci/env.sh: ci/requirements has no $name.txt" >&2 && exit 2; }
    build=build_pinned inputs=(ci/requirements/{"$name".*,core.txt,verl.txt,gpu-only.txt} pyproject.toml)
    ;;
esac
stamp="$PWD $(cat "${inputs[@]}" | cksum)"
if [[ ! -f $venv/stamp || $(<"$venv/stamp") != "$stamp" ]]; then
  UV_NATIVE_TLS=1 $build >&2
  echo "$stamp" >"$venv/stamp"
fi
echo "$venv"
