PYTHON ?= python3
PROCESSES ?= 4
BIN := .venv/bin
# Most of PyTorch is never imported, so pip compiles nothing, and Python keeps what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test quick test-gpu test-lowest lint lock

setup: .venv/installed

define install
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable $(1)
endef

.venv/demo-installed: pyproject.toml constraints.txt
	@echo 'Setting up .venv with trainmon and PyTorch. This happens once.'
	$(call install,.)
	touch $@

.venv/installed: pyproject.toml constraints.txt
	@echo 'Setting up .venv with PyTorch and the test tools. This takes a few minutes, once.'
	$(call install,".[dev]")
	touch $@ .venv/demo-installed

demo: .venv/demo-installed
	$(BIN)/trainmon demo $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses $(PROCESSES) --dist loadgroup

quick: setup
	QUICK=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-gpu: setup
	$(BIN)/pytest tests/gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every lower bound in pyproject.toml as an exact version. torch comes from conda-forge, which has
# small CPU builds of old versions, and so does the oldest Python.
BOUNDS := $(filter-out torch==%, $(shell grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/'))
LOWEST := $(BOUNDS) build hypothesis ipykernel pandas pytest pytest-timeout pytest-xdist torchdata
CONDA_TORCH = micromamba create --yes --quiet --channel conda-forge --prefix $(abspath $(1)) \
	python=3.10 pip 'pytorch=$(2)=cpu_generic*'
PLAIN := .lowest/2.4.1
FRAMEWORKS := .lowest/2.6.0

.lowest/%/installed: pyproject.toml .ci/constraints-lowest.txt
	rm -rf $(@D)
	$(call CONDA_TORCH,$(@D),$*)
	$(@D)/bin/pip install --quiet --constraint .ci/constraints-lowest.txt $(LOWEST)
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

# It leaves out the tests of other programs, and those of the schema, whose tool needs newer packages,
# as TRL does.
test-lowest: $(PLAIN)/installed $(FRAMEWORKS)/installed
	$(PLAIN)/bin/pytest --numprocesses $(PROCESSES) --dist loadgroup -k "not transformers" \
		--ignore tests/deploy --ignore tests/test_slurm_scripts.py --ignore tests/integrations \
		--ignore tests/server/test_page.py --ignore tests/server/test_schema.py \
		--ignore tests/server/test_charts.py --ignore tests/ui/test_browser.py \
		--ignore tests/server/test_findings_page.py --ignore tests/launcher/test_frameworks.py
	$(PLAIN)/bin/pytest tests/integrations/test_lightning.py
	$(FRAMEWORKS)/bin/pytest --numprocesses 2 --dist loadgroup --ignore tests/integrations/test_trl.py \
		tests/integrations tests/compat tests/profiling/test_frameworks.py \
		tests/launcher/test_frameworks.py tests/test_examples.py

# Takes the newest versions that pyproject.toml allows. The first line of constraints.txt is yours.
PINS = $(1)/bin/pip list --format freeze --exclude-editable \
	--exclude pip --exclude setuptools --exclude torch
lock:
	rm -rf build/lock
	$(PYTHON) -m venv build/lock/newest
	head -n 1 constraints.txt > build/lock/constraints.txt
	build/lock/newest/bin/pip install --quiet --constraint build/lock/constraints.txt --editable ".[dev]"
	$(call PINS,build/lock/newest) | sed 's/$$/; python_version >= "3.11"/' >> build/lock/constraints.txt
	$(call CONDA_TORCH,build/lock/lowest,$(notdir $(FRAMEWORKS)))
	build/lock/lowest/bin/pip install --quiet $(LOWEST)
	$(call PINS,build/lock/lowest) > .ci/constraints-lowest.txt
	mv build/lock/constraints.txt constraints.txt
	rm -rf build/lock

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
