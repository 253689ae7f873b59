PYTHON_VERSION := $(shell cat .python-version)
HAS_VERSION := import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")
CANDIDATES = python$(PYTHON_VERSION) python3 python "$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)"
PYTHON ?= $(shell for name in $(CANDIDATES); do "$$name" -c '$(HAS_VERSION)' 2>/dev/null && echo "$$name" && break; done)
BIN := .venv/bin
# The import sets the environment of the hub's client.
DOWNLOAD := $(BIN)/python -c 'import fishray.detector, huggingface_hub.cli.hf as hf; hf.main()' download --quiet
MODEL_FILES := config.json preprocessor_config.json model.safetensors

.PHONY: demo test lint schemas models upgrade

demo: .venv/installed
	$(BIN)/fishray demo

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: .venv/installed
	$(BIN)/python schemas/generate.py

# The tests download nothing themselves.
models: .venv/installed
	$(DOWNLOAD) timm/resnet50.a1_in1k model.safetensors
	$(DOWNLOAD) facebook/dinov2-small $(MODEL_FILES)
	$(DOWNLOAD) facebook/sam2.1-hiera-tiny $(MODEL_FILES)
	$(DOWNLOAD) facebook/detr-resnet-50 $(MODEL_FILES)

# A new environment, so that packages which are no longer required leave the constraints too.
upgrade:
	rm -rf .venv
	$(MAKE) .venv/python-$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip list --format=freeze --exclude fishray --exclude pip | sed 's/+.*//' > constraints.txt
	$(MAKE) lint test

.venv/installed: pyproject.toml constraints.txt .venv/python-$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/python-$(PYTHON_VERSION):
	$(if $(PYTHON),,$(error fishray needs Python $(PYTHON_VERSION): install it from python.org or with `uv python install $(PYTHON_VERSION)`))
	"$(PYTHON)" -m venv --clear .venv
	touch $@
