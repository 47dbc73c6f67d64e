PYTHON ?= python3

.PHONY: demo test test-ecosystem test-oldest test-mutants bench

demo: .venv/demo.installed
	.venv/bin/python examples/ppo.py

test: .venv/test.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest

test-ecosystem: .venv-ecosystem/installed
	bash tests/ecosystem/run.sh

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/.*"\([a-z][a-z-]*\)>=\([0-9.]*\)".*/\1==\2/p' pyproject.toml > .venv-oldest/lower-bounds.txt
	.venv-oldest/bin/python -m pip install -q -c .venv-oldest/lower-bounds.txt -e ".[dev]"
	.venv-oldest/bin/pytest

test-mutants: .venv/test.installed
	.venv/bin/python -m tests.mutants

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

.venv-ecosystem/installed: pyproject.toml constraints.txt $(wildcard tests/ecosystem/requirements*.txt) | .venv-ecosystem/bin/python
	.venv-ecosystem/bin/python -m pip install -q -c constraints.txt -e ".[ray,video]" -r tests/ecosystem/requirements.txt
	.venv-ecosystem/bin/python -m pip install -q -c constraints.txt --no-deps -r tests/ecosystem/requirements-no-deps.txt
	touch $@
