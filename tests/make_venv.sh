#!/usr/bin/env bash
# Makes another environment that links to the torch in .venv, which is most of what one takes to install.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"${PYTHON:-python3}" -m venv --clear "$1"
ln -s "$(packages "$checkout/.venv")"/{torch,torchgen,functorch,torch-*.dist-info} "$(packages "$1")"
