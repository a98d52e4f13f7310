#!/usr/bin/env bash
# Installs the package as users do, outside the checkout and without ExecuTorch, and runs the demo.
set -euo pipefail

checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

bash "$checkout/tests/make_venv.sh" env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"

for source in dist/*.whl "git+file://$checkout"; do
    env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$source"
    env/bin/inspector demo > demo.txt
    grep --quiet blocks.0.conv2 demo.txt
    env/bin/inspector report "$(env/bin/inspector demo --path)"
    grep --quiet blocks.0.conv2 report.html
    env/bin/pip uninstall --quiet --yes dump-inspector
    echo "the demo runs from $source"
done
