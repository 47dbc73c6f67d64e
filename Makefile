PYTHON ?= python3
# Only the plugins that we use. Each process would also import Hydra's and AnyIO's, and rewrite their assertions.
PLUGINS = --disable-plugin-autoload -p xdist -p _hypothesis_pytestplugin
PARALLEL_PYTEST = pytest $(PLUGINS) --numprocesses=logical --maxprocesses=8 --dist=worksteal

# Threads that spin while they wait would take the cores from the other processes' tests.
test-behaviour test-oldest: export OMP_WAIT_POLICY = PASSIVE
# Or each new process would compile the package and the tests again.
test-behaviour test-oldest: export PYTHONDONTWRITEBYTECODE =
test-behaviour test-oldest: export PYTHONPATH = $(CURDIR)/tests/startup

.PHONY: demo test test-types test-behaviour test-ecosystem test-mjlab test-lerobot test-oldest test-mutants bench

demo: .venv/demo.installed
	.venv/bin/python examples/ppo.py

test: .venv/test.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	$(MAKE) --no-print-directory --jobs=2 test-types test-behaviour

test-types: .venv/test.installed
	.venv/bin/mypy

test-behaviour: .venv/test.installed
	.venv/bin/$(PARALLEL_PYTEST)

test-ecosystem: .venv-ecosystem/installed
	bash tests/ecosystem/run.sh

test-mjlab: .venv-mjlab/installed
	.venv-mjlab/bin/python -m pytest tests/mjlab

test-lerobot: .venv-lerobot/installed
	HF_HUB_OFFLINE=1 .venv-lerobot/bin/python -m pytest tests/lerobot

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/.*"\([a-z][a-z-]*\)>=\([0-9.]*\)".*/\1==\2/p' pyproject.toml > .venv-oldest/lower-bounds.txt
	.venv-oldest/bin/python -m pip install -q -c .venv-oldest/lower-bounds.txt -e ".[dev]"
	.venv-oldest/bin/$(PARALLEL_PYTEST)

test-mutants: .venv/test.installed
	.venv/bin/python -m tests.mutants

bench: .venv-ecosystem/installed
	.venv-ecosystem/bin/python -m benchmarks

.venv/bin/python .venv-ecosystem/bin/python .venv-mjlab/bin/python .venv-lerobot/bin/python:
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

# mjlab pins its own MuJoCo and rsl_rl, so it cannot share the ecosystem's environment.
.venv-mjlab/installed: pyproject.toml constraints.txt | .venv-mjlab/bin/python
	grep -iE '^(torch|lightning|gymnasium|tensordict|numpy)==' constraints.txt > .venv-mjlab/constraints.txt
	.venv-mjlab/bin/python -m pip install -q -c .venv-mjlab/constraints.txt -e . mjlab==1.6.1 hypothesis pytest
	@# Nothing here needs torchvision, but Lightning imports it, and PyPI's fails beside a CPU build of torch.
	.venv-mjlab/bin/python -m pip uninstall -q -y torchvision
	touch $@

# LeRobot needs torchvision and an older huggingface_hub. Its other requirements are for robots and cameras.
.venv-lerobot/installed: pyproject.toml constraints.txt tests/lerobot/requirements.txt | .venv-lerobot/bin/python
	grep -iE '^(lightning|gymnasium|tensordict|numpy)==' constraints.txt > .venv-lerobot/constraints.txt
	.venv-lerobot/bin/python -m pip install -q -c .venv-lerobot/constraints.txt -e . -r tests/lerobot/requirements.txt
	.venv-lerobot/bin/python -m pip install -q --no-deps lerobot==0.4.4 gym-pusht==0.1.8
	touch $@
