PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
READY := $(VENV)/.installed
SPHINX ?= $(VENV)/sphinx

.PHONY: demo test test-all lint docs reference pictures notebooks install gpu-compiler

demo: $(READY)
	$(BIN)/specjax generate "Write a Python function that checks whether a number is prime." --color --max-new-tokens 256

# Most of the time goes on compiling tiny models, so this takes XLA's quickest way. test-all takes the default.
# jax 0.12 refuses the second flag, so drop it when requirements.txt moves on.
test: export XLA_FLAGS := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false
test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

test-all: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m ""

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Any warning fails it, and a broken link or anchor is one.
docs: $(SPHINX)/.installed
	rm -rf build/site
	PYTHONPATH=$(SPHINX) $(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

reference: $(READY)
	$(BIN)/python -m docs.write_reference

pictures: $(READY)
	$(BIN)/python -m docs.draw_pictures

# On the real models, storing the outputs. The tests run the same notebooks on toy models.
notebooks: $(READY)
	PYTHONWARNINGS="ignore:IProgress not found" $(BIN)/jupyter-execute --inplace notebooks/*.ipynb

install: $(READY)

# XLA's GPU compiler needs no GPU (Linux, 0.6 GB). Without it, the tests of `specjax plan` for GPUs are skipped.
gpu-compiler: $(READY)
	version=$$($(BIN)/python -c 'from importlib.metadata import version; print(version("jax"))'); \
	$(INSTALL) --no-deps --upgrade --target $(VENV)/gpu-compiler \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12==12.9.86

$(SPHINX)/.installed: docs/requirements.txt | $(READY)
	rm -rf $(SPHINX)
	$(INSTALL) --target $(SPHINX) -r docs/requirements.txt
	@touch $@

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("specjax needs Python 3.11 or later; try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements.txt
	$(INSTALL) --no-deps --no-build-isolation -e .
	@touch $@
