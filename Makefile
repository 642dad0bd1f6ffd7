PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXAMPLE := build/classifier.onnx
MODEL ?= $(EXAMPLE)
PEERS ?= $(HOME)/.cache/trtserve-bench/peers
INFINITY ?= $(HOME)/.cache/trtserve-bench/infinity
CLIENTS ?= $(HOME)/.cache/trtserve-bench/clients
EXPORTERS ?= $(HOME)/.cache/trtserve-bench/exporters
FIREFOX_DRIVER ?= $(HOME)/.cache/trtserve-bench/firefox-driver
REFERENCES ?= $(HOME)/.cache/trtserve-bench/references
TASK_DATA ?= $(HOME)/.cache/trtserve-bench/task-data
PYTEST := -m pytest -q -n 3 --dist loadfile
# A GPU host may have no network, so gpu-check installs nothing and takes whichever Python is at hand.
HOST_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: run test test-cpu test-simulated test-slow lint bench firefox-check triton-check task-check deploy-check versions-check legacy-check soak conformance zoo gpu-check

run: $(VENV)/.installed $(addprefix $(VENV)/.extra-,$(EXTRAS)) $(EXAMPLE)
	$(BIN)/trtserve serve "$(MODEL)" --data-dir .trtserve $(FLAGS)

test: test-cpu test-simulated

test-cpu: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python $(PYTEST) -m "not gpu and not simulated and not deploy and not published and not references and not slow"

test-simulated: $(VENV)/.dev
	GPU_SIM_TENSORRT=1 $(BIN)/python -m tests.gpu_sim python $(PYTEST) -m "(gpu or simulated) and not slow"

test-slow: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python $(PYTEST) -m "slow and not simulated"
	GPU_SIM_TENSORRT=1 $(BIN)/python -m tests.gpu_sim python $(PYTEST) -m "slow and simulated"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(PEERS)/.installed $(INFINITY)/.installed
	$(BIN)/python -m benchmarks.cpu --peers $(PEERS) --infinity $(INFINITY) $(FLAGS)

# Playwright 1.66 sends a command that Firefox ESR 153 does not know, so an earlier release drives it.
firefox-check: $(VENV)/.dev
	$(BIN)/python -m pip install -q --upgrade --target $(FIREFOX_DRIVER) playwright==1.58.0
	CONSOLE_BROWSER=firefox PYTHONPATH=$(FIREFOX_DRIVER) CUDA_VISIBLE_DEVICES= \
		$(BIN)/python -m pytest -q -rs -m "browser and not simulated" tests/console

# perf_analyzer needs Debian's libb64-0d.
triton-check: $(VENV)/.dev $(PEERS)/.installed $(CLIENTS)/.installed
	TRITON_PEERS=$(PEERS) TRITON_CLIENTS=$(CLIENTS) $(BIN)/python -m pytest -q -rs -m triton tests/service tests/public

# TASK_DATA keeps the built models. Delete it after changing how a model is read or exported.
task-check: $(VENV)/.dev $(REFERENCES)/.installed
	TASK_REFERENCES=$(REFERENCES) TASK_DATA=$(TASK_DATA) $(BIN)/python -m pytest -q -m references tests/references $(FLAGS)

deploy-check: $(VENV)/.dev
	.ci/deploy-check $(BIN)/python $(FLAGS)

versions-check:
	.ci/versions-check $(PYTHON) $(FLAGS)

legacy-check: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m published tests/importers tests/cpp

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(FLAGS)

conformance: $(VENV)/.dev
	$(BIN)/python -m benchmarks.conformance $(FLAGS)

zoo: $(VENV)/.dev $(EXPORTERS)/.installed
	$(BIN)/python -m benchmarks.zoo --exporters $(EXPORTERS) $(FLAGS)

gpu-check:
	$(HOST_PYTHON) -m benchmarks.gpu_check $(FLAGS)

$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q -r $<
	touch $@

$(INFINITY)/.installed: benchmarks/peers/infinity_requirements.txt
	$(PYTHON) -m venv $(INFINITY)
	$(INFINITY)/bin/python -m pip install -q -r $<
	touch $@

$(CLIENTS)/.installed: tests/public/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install -q -r $<
	touch $@

$(REFERENCES)/.installed: tests/references/requirements.txt
	$(PYTHON) -m venv $(REFERENCES)
	$(REFERENCES)/bin/python -m pip install -q -r $<
	touch $@

$(EXPORTERS)/.installed: benchmarks/zoo/requirements.txt
	$(PYTHON) -m venv $(EXPORTERS)
	$(EXPORTERS)/bin/python -m pip install -q -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.extra-%: pyproject.toml constraints.txt | $(VENV)/.installed
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@

$(EXAMPLE): | $(VENV)/.installed
	$(BIN)/python -c 'from converters.build.synthetic.example import Path, write_example; write_example(Path("$@"))'
