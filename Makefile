PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
PYTEST := $(BIN)/pytest -q
# By file, so that a module's fixtures are made once. In order, so that no slow file starts last.
PARALLEL := $(PYTEST) -n $(WORKERS) --dist=loadfile --no-loadscope-reorder

.PHONY: demo test-quick test test-native test-gloo test-sim test-sim-job test-pretrained
.PHONY: test-inductor test-compiled test-gpu test-hosts test-mutations test-versions
.PHONY: lint docs notebooks package bench

demo: $(VENV)/.demo
	$(BIN)/python docs/examples/digits.py

test-quick: $(VENV)/.test
	$(PARALLEL) --quick

# The contract suite runs here, on processes, on the simulated accelerator, and in part on both.
test: test-native test-gloo test-sim test-sim-job

test-native: $(VENV)/.test
	$(PARALLEL)

test-gloo: $(VENV)/.test
	$(PYTEST) --backend=gloo tests/contract tests/distributed/in_job --ignore tests/contract/meshes
	$(PYTEST) --backend=gloo --processes=6 tests/contract/meshes

test-sim: $(VENV)/.test
	@if command -v g++ >/dev/null; then \
		set -x; $(PARALLEL) --backend=sim tests/simulator tests/contract tests/gpu; \
	else \
		echo "SKIPPED: the simulator's tests need g++"; test -z "$$CI"; \
	fi

# A job on simulated cards. A stream of its own for each lane is where most races show.
ON_CARDS := checkpoint collectives data_parallel gradients layouts moves sharding streams training
test-sim-job: $(VENV)/.test
	@if command -v g++ >/dev/null; then \
		set -ex; \
		$(PYTEST) --backend=sim-job -k "on_cards or own-stream" tests/distributed/on_cards \
			$(ON_CARDS:%=tests/contract/test_%.py); \
		$(PYTEST) --backend=sim-job -k own-stream --processes=6 \
			tests/contract/meshes/test_errors.py tests/contract/meshes/test_sharding.py; \
	else \
		echo "SKIPPED: the simulator's tests need g++"; test -z "$$CI"; \
	fi

# Downloads three models from Hugging Face, and skips the tests of any that it cannot fetch.
test-pretrained: $(VENV)/.test
	$(PYTEST) -m pretrained

# The contract suite with compile=True as the default, and a quick stand-in for Inductor.
test-compiled: $(VENV)/.test
	$(PARALLEL) --compile tests/contract
	$(PYTEST) --compile --backend=gloo tests/contract/test_training.py tests/contract/test_data_parallel.py

# Needs g++.
test-inductor: $(VENV)/.test
	$(PYTEST) -m inductor

# Needs a CUDA card, and fails without one. It installs nothing, so that it can run offline: it uses
# the virtual environment if there is one, and otherwise PYTHON.
test-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu

# Two hosts in network namespaces. Needs root and iproute2.
test-hosts: $(VENV)/.test
	$(PYTEST) -m hosts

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
	$(MAKE) test test-inductor VENV=.venv-$*

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.dev
	$(PYTEST) -m notebooks

# Build the wheel, and run the README's example on it from outside the checkout.
package: $(VENV)/.dev
	$(PYTEST) -m package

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
