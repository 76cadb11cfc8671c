PYTHON ?= python3
VENV := .venv

# The newest CUDA that the driver supports picks the extra; with no driver there is none.
# Override it with `make demo CUDA=12`, or `CUDA=` for no GPU packages.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | \
	awk '$$1 >= 13 {print 13} $$1 == 12 {print 12} {exit}')
EXTRAS := test$(if $(CUDA),$(shell echo ,)cuda$(CUDA))
INSTALLED := $(VENV)/installed-cuda$(CUDA)
# Tests on a GPU run one at a time, since some need most of its memory.
JOBS ?= $(if $(CUDA),0,2)

.PHONY: demo notebook test lint
demo: $(INSTALLED)
	$(VENV)/bin/multigpu demo

# The override lets the monitor's Cancel button through while a cell runs. Containers run as root,
# which Jupyter refuses unless told; it still listens on loopback only, and asks for its token.
notebook: $(INSTALLED)
	install -D -m 644 notebooks/overrides.json $(VENV)/share/jupyter/lab/settings/overrides.json
	$(VENV)/bin/jupyter lab --ip=127.0.0.1 --allow-root notebooks/1-tour.ipynb

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest --numprocesses=$(JOBS)

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "multigpu needs Python 3.11 or newer; name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

$(VENV)/installed-lint: $(INSTALLED)
	$(VENV)/bin/python -m pip install --quiet --editable '.[lint]'
	touch $@
