# Everything goes into $(VENV). To use an environment that you have, pass VENV=path.
PYTHON ?= python3
VENV ?= .venv
RUN = "$(VENV)/bin/python"
BENCHMARKS = transports model_runtime_speed amdinfer_api onnx_worker startup recovery scaling pipelines embeddings

.PHONY: demo test lint format hooks benchmark peers soak fuzz gpu

demo: $(VENV)/.installed-demo
	"$(VENV)/bin/amdinfer" demo

test: $(VENV)/.installed-test
	$(RUN) -m pytest -n 3 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

format: $(VENV)/.installed-test
	$(RUN) -m ruff check --fix .
	$(RUN) -m ruff format .

hooks: $(VENV)/.installed-test
	$(RUN) -m pre_commit install

benchmark: $(VENV)/.installed-test
	status=0; for name in $(BENCHMARKS); do $(RUN) -m benchmarks.$$name || status=1; done; exit $$status

peers soak: $(VENV)/.installed-test
	$(RUN) -m benchmarks.$@ $(ARGS)

fuzz: $(VENV)/.installed-fuzz
	$(RUN) -m tests.fuzz $(ARGS)

# Runs in $(PYTHON) as it is, because the CUDA builds of CuPy and torch depend on the driver.
gpu:
	$(PYTHON) -c "import shm; shm.empty(1, 'uint8', 'cuda')"
	$(PYTHON) -m pytest -m gpu $$(grep -rl mark.gpu tests --include='test_*.py') tests/shm/wrappers
	$(PYTHON) -m benchmarks.gpu

$(VENV)/bin/python:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/python
	$(RUN) -m pip install $(if $(filter demo,$*),,--quiet) --editable '.[$*]'
	touch "$@"
