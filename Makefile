PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test quick test-gpu lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@echo 'Setting up .venv with PyTorch and the test tools. This takes a few minutes, once.'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/trainmon demo $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 4 --dist loadgroup

quick: setup
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-gpu: setup
	$(BIN)/pytest tests/gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs/metrics.md: trainmon/server/catalogue.py trainmon/server/reference.py trainmon/core/status.py | setup
	$(BIN)/python -m trainmon.server.reference > $@

.PHONY: dashboards
dashboards: setup
	$(BIN)/python -m grafana.generate

deploy/kubernetes/rules.yaml: deploy/alerts.yml
	printf '%s\n' '# Made from deploy/alerts.yml by `make $@`.' \
		'apiVersion: monitoring.coreos.com/v1' 'kind: PrometheusRule' \
		'metadata:' '  name: trainmon' 'spec:' > $@
	sed 's/^./  &/' $< >> $@
