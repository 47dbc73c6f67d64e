#!/usr/bin/env bash
# Runs the tests against third-party libraries. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv="$PWD/.venv-ecosystem"

# ManiSkill brings opencv-python, which overwrites the headless build and does not import without libGL.
if ! "$venv/bin/python" -c "import cv2" 2>/dev/null; then
  "$venv/bin/python" -m pip install -q --force-reinstall --no-deps -c constraints.txt opencv-python-headless
fi

# ManiSkill wants a Vulkan device even when it renders nothing. Lavapipe is one, in software.
if [ -z "${VK_ICD_FILENAMES:-}" ]; then
  driver="$venv/lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
  if [ ! -f "$driver" ] && command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$venv/lavapipe" --override-channels -c conda-forge mesa-lavapipe=26.2.3
  fi
  if [ -f "$driver" ]; then
    export VK_ICD_FILENAMES="$driver"
  fi
fi

exec "$venv/bin/python" -m pytest tests/ecosystem "$@"
