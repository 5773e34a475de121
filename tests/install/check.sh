#!/usr/bin/env bash
# Installs the last commit from a wheel, an sdist and a git URL, each into a new environment outside the checkout,
# and runs the main job there. Name some of wheel, sdist and git to check only those.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" source
"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
declare -A origins=([wheel]=$(echo dist/*.whl) [sdist]=$(echo dist/*.tar.gz) [git]=git+file://$scratch/source)

kinds=("$@")
(($#)) || kinds=(wheel sdist git)
for kind in "${kinds[@]}"; do
  "$python" -m venv env
  env/bin/pip install --quiet --no-compile --constraint source/constraints.txt "${origins[$kind]}"
  env/bin/python -m agentsched.run rag_haystack --requests 2 --policy auto --json >summary.json
  env/bin/python - "$kind" <<'PYTHON'
import json, pathlib, sys

summary = json.loads(pathlib.Path("summary.json").read_text())
kernel, counts = summary["environment"]["attention"], summary["runs"][0]["counts"]
print(f"{sys.argv[1]}: {counts['completed']} requests completed, with {kernel}")
sys.exit(counts["completed"] != 2 or not kernel.startswith("agentsched-"))
PYTHON
  rm -rf env
done
