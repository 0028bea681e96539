PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: train test test-full-size lint gpu-check

train: $(READY)
	$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadscope -m "not full_size" $(ARGS)

test-full-size: $(READY)
	$(BIN)/python -m pytest -n 2 -m full_size $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses the environment that is there, so that it runs on a GPU image with no network.
gpu-check:
	PYTHONPATH=src:$$PYTHONPATH $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --no-deps --no-build-isolation --editable .
	touch $@
