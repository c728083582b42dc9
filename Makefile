PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-hosts test-mutations test-versions lint docs notebooks package bench

demo: $(VENV)/.demo
	$(BIN)/python docs/examples/digits.py

# The contract suite runs three times: here, on three processes, and on the simulated accelerator.
test: $(VENV)/.test
	$(BIN)/pytest -q
	$(BIN)/pytest -q --backend=gloo tests/contract tests/distributed/in_job
	@if command -v g++ >/dev/null; then \
		set -x; $(BIN)/pytest -q --backend=sim tests/simulator tests/contract; \
	else \
		echo "SKIPPED: the simulator's tests need g++"; test -z "$$CI"; \
	fi

# Two hosts in network namespaces. Needs root and iproute2.
test-hosts: $(VENV)/.test
	$(BIN)/pytest -q -m hosts

# Remove each wait and record_stream in turn, and require the simulator's tests to notice.
test-mutations: $(VENV)/.test
	$(BIN)/python -m tests.simulator.mutations

# The oldest and the newest of Python and torch. Each takes several GB.
test-versions: test-python-3.10 test-python-3.13
test-python-3.10: TORCH = torch==2.11.0
test-python-3.13: TORCH = torch

test-python-%: $(VENV)/.dev
	$(BIN)/uv venv --clear --python $* .venv-$*
	$(BIN)/uv pip install -q --compile-bytecode --python .venv-$* "$(TORCH)" -e ".[test]"
	touch .venv-$*/.torch .venv-$*/.test
	$(MAKE) test VENV=.venv-$*

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.dev
	$(BIN)/pytest -q -m notebooks

# Build the wheel, and run the README's example on it from outside the checkout.
package: $(VENV)/.dev
	$(BIN)/pytest -q -m package

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks chart

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
