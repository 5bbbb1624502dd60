#!/bin/sh
# Builds .venv-sglang, in which a real SGLang runs on the CPU. Usage: [UV=path/to/uv] tools/setup_sglang_cpu.sh
set -eu
cd "$(dirname "$0")/.."
uv=${UV:-$(command -v uv || echo .venv-uv/bin/uv)} # `make install` puts one there
[ -x .venv-sglang/bin/python ] || "$uv" venv --quiet --clear --python 3.12 .venv-sglang
# Each server is three Python processes, which all start far sooner from bytecode.
"$uv" pip install --quiet --python .venv-sglang --compile-bytecode --no-deps -r requirements/sglang-cpu.txt
"$uv" pip install --quiet --python .venv-sglang --no-deps -e . # for its attention plug-in
