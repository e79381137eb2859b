PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo check test lint soak bench crds kube-demo rdma-demo rdma-hardware rdma-kube

demo: .venv/plain  ## Store and read back real files in an embedded cluster
	$(BIN)/python examples/demo.py
	$(BIN)/crail local -- $(BIN)/python examples/simulation.py

check: lint  ## The quick subset: static checks and unit tests
	$(BIN)/pytest tests/unit

test: lint  ## Everything: unit, real processes, RDMA in a guest, real Kubernetes
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --cache-dir .imports_cache

soak: .venv/dev  ## At least 1,000 faults against real processes
	$(BIN)/python -m tests.faults.soak

bench: .venv/dev  ## Every benchmark, or those named in ONLY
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
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/plain
