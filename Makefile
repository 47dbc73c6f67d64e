PYTHON ?= python3

.PHONY: demo test test-ecosystem bench

demo: .venv/demo.installed
	.venv/bin/python examples/ppo.py

test: .venv/test.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest

test-ecosystem: .venv-ecosystem/installed
	bash tests/ecosystem/run.sh

bench: .venv-ecosystem/installed
	.venv-ecosystem/bin/python -m benchmarks

.venv/bin/python .venv-ecosystem/bin/python:
	$(PYTHON) -m venv $(firstword $(subst /, ,$@))

.venv/demo.installed: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/test.installed: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

.venv-ecosystem/installed: pyproject.toml constraints.txt tests/ecosystem/requirements.txt | .venv-ecosystem/bin/python
	.venv-ecosystem/bin/python -m pip install -q -c constraints.txt -e ".[video]" -r tests/ecosystem/requirements.txt
	touch $@
