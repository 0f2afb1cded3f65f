PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# On a machine with an NVIDIA GPU: make demo EXTRAS=lab,cuda13
EXTRAS ?= lab

.PHONY: demo lab notebooks test

demo: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/passlab compare dataset:tiny_encoder

lab: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/jupyter lab notebooks/01-quickstart.ipynb

notebooks: $(VENV)/.installed-lab,test
	$(BIN)/python notebooks/execute.py

test: $(VENV)/.installed-lab,test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
