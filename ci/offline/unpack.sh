#!/usr/bin/env bash
# For ci/env.sh: adds the new and changed packs in .hosts/ to .venvs/gpu, in front of the machine's own packages.
# A pack stays installed when its archive is gone, so the packs can arrive one by one.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/../.."
venv=$PWD/.venvs/gpu
purelib='import sysconfig; print(sysconfig.get_path("purelib"))'
mkdir -p "$venv/packs"
exec 9>"$venv/lock"
flock 9

is_recorded() { [[ -f $venv/$1 && $(<"$venv/$1") == "$2" ]]; }
# Some packages ship files for other Pythons, which fail. Few of the files that are left out are ever imported.
compile() { "$venv/bin/python" -m compileall -qq -j 0 -x '/tests?/|/transformers/models/.*/mod(eling|ular)_' "$@" || true; }

unpack() {
  local files=$venv/packs/${1##*/}.files
  [[ ! -f $files ]] || (cd "$site" && grep -v '/$' "$files" | xargs -d '\n' rm -f)
  tar -I 'xz -T0' -C "$site" -xvf "$1" >"$files"
}

machine=()
[[ -f $venv/offline ]] || python3 -m venv --without-pip "$venv"
site=$("$venv/bin/python" -c "$purelib")
if [[ ! -f $venv/offline ]]; then
  packages=$(python3 -c "$purelib")
  echo "$packages" >"$site/machine.pth"
  # Without bytecode, each of the processes that start side by side would compile these for itself.
  machine=("$packages"/{torch,triton,transformers,sympy,numpy,scipy,sklearn,pandas,networkx,torchvision})
fi

new=() jobs=()
for pack in .hosts/*.tar.xz; do
  is_recorded "packs/${pack##*/}" "$(cksum <"$pack")" && continue
  echo "Unpacking $pack" >&2
  unpack "$pack" &
  new+=("$pack") jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done

stamp="$PWD $(find pyproject.toml ci/offline/standins -type f -not -name '*.pyc' | sort | xargs cat | cksum)"
if ((${#new[@]})) || ! is_recorded stamp "$stamp"; then
  cp -r ci/offline/standins/. "$site"
  compile "$site" &
  for package in "${machine[@]}"; do compile "$package" & done
  is_recorded stamp "$stamp" || "$venv/bin/python" -m pip install -q --no-index --no-deps --no-build-isolation -e . >&2
  wait
  for pack in "${new[@]}"; do cksum <"$pack" >"$venv/packs/${pack##*/}"; done
  echo "$stamp" >"$venv/stamp"
  touch "$venv/offline"
fi
echo "$venv"
