PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that each target installs only what it needs.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	$(BIN)/python -m compileall -q runtime quant cli
	touch $@

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/test.installed
	$(BIN)/python -m pytest -q -n 2

# The checkers find packages by folder name, so they are shown the three under their installed names.
lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy_root/ncnnq
	for package in runtime quant cli; do ln -sfn ../../$$package .mypy_root/ncnnq/$$package; done
	$(BIN)/mypy -p ncnnq
	PYTHONPATH=.mypy_root $(BIN)/lint-imports --no-cache
