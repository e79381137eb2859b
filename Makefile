PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

EXTRA ?= dev
# Much of a test is waiting for a lease or a time-out, so three jobs suit two cores.
JOBS ?= 3
SIDE_BY_SIDE = +$(MAKE) --no-print-directory --keep-going --jobs=$(JOBS) --output-sync=target
# These are found and not listed, so that `make test` cannot miss a new directory of tests.
TIERS := $(sort $(foreach file,$(wildcard tests/*/test_*.py tests/*/*/test_*.py),$(word 2,$(subst /, ,$(file)))))
OTHER_TIERS := $(filter-out process rdma kube,$(TIERS))

.PHONY: demo check test test-loopback test-process test-hdf5 lint soak bench crds
.PHONY: test-process-1 test-process-2 kube-demo rdma-demo rdma-hardware rdma-kube

demo: .venv/plain  ## Store and read back real files in an embedded cluster
	$(BIN)/python examples/demo.py
	$(BIN)/crail local -- $(BIN)/python examples/simulation.py

check: .venv/dev  ## The quick subset: static checks and unit tests
	$(SIDE_BY_SIDE) lint test-unit

# The RDMA guest and the Kubernetes labs each need both cores of a small machine, so they run alone.
test: lint  ## Everything: unit, real processes, RDMA in a guest, real Kubernetes
	$(MAKE) --no-print-directory --keep-going --jobs=1 test-loopback test-rdma test-kube

test-loopback: .venv/dev  ## Every tier that needs only Linux
	$(SIDE_BY_SIDE) test-process test-hdf5 $(addprefix test-,$(OTHER_TIERS))

# It is by far the longest of these tiers, so it runs in two halves.
test-process: test-process-1 test-process-2

test-process-1: .venv/dev
	$(BIN)/pytest tests/process/test_[a-f]*.py

test-process-2: .venv/dev
	$(BIN)/pytest tests/process --ignore=tests/process/hdf5 --ignore-glob='tests/process/test_[a-f]*.py'

test-hdf5: .venv/dev
	$(BIN)/pytest tests/process/hdf5

test-%: .venv/dev  ## One directory of tests, as in test-unit or test-kube
	$(BIN)/pytest tests/$*

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --cache-dir .imports_cache

soak: .venv/dev  ## 5,000 faults against pairs and triples, with a mount and write-back
	$(BIN)/python -m tests.faults.soak

bench: .venv/dev  ## Every benchmark, or those named in ONLY; CHART names a file for the chart
	$(BIN)/python -m benchmarks $(ONLY)

crds: .venv/dev  ## Rewrite what is generated from the operator's models
	$(BIN)/python -m tests.lab.generate

kube-demo rdma-demo rdma-hardware: .venv/dev
	tests/lab/$@

rdma-kube: .venv/dev  ## The operator's pods move a job's bytes by RDMA, on two emulated nodes
	$(BIN)/python -m tests.rdma.on_kubernetes

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/plain: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[hdf5]'
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(EXTRA)]'
	touch $@ .venv/plain
