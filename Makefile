PYTHON ?= python3
BIN := .venv/bin
# The end-to-end tests mostly wait, so the worker count can exceed the core count.
WORKERS ?= 4
# The minor version of the control plane: 1.30, 1.33 or 1.34. Empty selects the newest.
KUBERNETES ?= $(TRIMTAB_TEST_KUBERNETES)
export TRIMTAB_TEST_KUBERNETES := $(KUBERNETES)
PIP_FLAGS := --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
# The tests start hundreds of Python processes, each of which would otherwise compile everything that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test soak lint demo demo-live bench generate constraints

test: lint
	$(BIN)/python -m tests.harness.programs
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --durations=10 -m "not extended"

# The slow variants of what `make test` covers.
.PHONY: test-extended
test-extended: .venv/dev-installed
	$(BIN)/python -m tests.harness.programs
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --durations=10 -m extended

# Real containers, and Trimtab's own image, on a real kubelet in QEMU; see CONTRIBUTING.md.
.PHONY: test-node
test-node: .venv/dev-installed
	$(BIN)/python -m tests.node $(ARGS)

.PHONY: test-e2e
test-e2e: .venv/dev-installed
	$(BIN)/python -m tests.harness.programs
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile tests/e2e

# Over 200 faults, on Kafka and embedded; see docs/operations.md.
soak: .venv/dev-installed
	$(BIN)/python -m tests.faults $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/installed
	$(BIN)/trimtab replay examples/zone-outage.jsonl.gz
	@echo
	$(BIN)/trimtab report --recording examples/zone-outage.jsonl.gz
	@echo
	$(BIN)/trimtab plan examples/cluster.yaml --policy examples/policy.yaml --surge
	@echo
	$(BIN)/trimtab plan examples/cluster.yaml --consolidate

demo-live: .venv/dev-installed
	@$(BIN)/python -m examples.live_demo

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

# Rewrites docs/settings.md and deploy/trimtab.yaml; a test fails while either is out of date.
generate: .venv/dev-installed
	$(BIN)/python -m deploy.generate

# Pins the newest versions compatible with every supported Python.
constraints: .venv/dev-installed
	$(BIN)/uv pip compile pyproject.toml --extra=dev --universal --python-version=3.11 --upgrade \
		--no-annotate --no-header --quiet --output-file=constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Trimtab into .venv"
	@$(BIN)/pip install $(PIP_FLAGS) --editable .
	@touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install $(PIP_FLAGS) --editable '.[dev]'
	@touch $@ .venv/installed
