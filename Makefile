# Everything is installed in .venv. uv finds or fetches Python 3.12, whichever Python 3 the machine has.
BIN := .venv/bin
export UV := $(CURDIR)/.venv-uv/bin/uv

.PHONY: install quickstart test test-quick lint sglang

install: .venv/installed

# Settings go in ARGS, as in: make quickstart ARGS="seed=1 output_dir=runs/seed-1"
quickstart: install
	$(BIN)/pppo train quickstart $(ARGS)

test: install sglang
	$(BIN)/pytest $(ARGS)

test-quick: install
	$(BIN)/pytest -m "not slow and not sglang and not slurm" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sglang: .venv-uv/installed
	bash tools/setup_sglang_cpu.sh

# .python-version would make pyenv refuse `python3` on a machine without 3.12, so this runs from outside.
.venv-uv/installed:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv
	touch $@

.venv/installed: pyproject.toml requirements/constraints.txt .venv-uv/installed
	"$$UV" venv --quiet --allow-existing --seed --python 3.12 .venv
	"$$UV" pip install --quiet --python .venv --compile-bytecode -c requirements/constraints.txt -e ".[dev,launch]"
	touch $@
