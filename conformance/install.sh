#!/usr/bin/env bash
# Installs each outside client into an environment of its own, since their requirements conflict.
set -euo pipefail
cd "$(dirname "$0")/.."

for client in "$@"; do
  python=".conformance/$client/bin/python"
  requirements="conformance/requirements/$client.txt"
  installed=".conformance/$client/installed.txt"
  install=(.venv/bin/python -m pip --python "$python" install --quiet --no-compile)
  cmp -s "$requirements" "$installed" && continue
  .venv/bin/python -m venv --clear --without-pip ".conformance/$client"
  case "$client" in
    lm_eval) # It borrows Moray's torch, which saves several gigabytes.
      packages='import site; print(site.getsitepackages()[0])'
      .venv/bin/python -c "$packages" >"$("$python" -c "$packages")/borrowed.pth"
      ;;
    gpt_oss) # It asks for Python 3.12, but its evaluations run on 3.11 and need few of its requirements.
      "${install[@]}" --no-deps --ignore-requires-python gpt-oss==0.0.9
      ;;
  esac
  "${install[@]}" --no-warn-conflicts --requirement "$requirements"
  cp "$requirements" "$installed"
done
