PYTHON ?= python3
# What to install as torch: a requirement, then any `uv pip install` options.
TORCH ?= torch

BIN := .venv/bin
UV := $(BIN)/uv
GO_DIR := bindings/golang

.PHONY: setup demo test test-full test-gpu lint test-go test-client-only FORCE

setup: .venv/.installed

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install uv

# Rewritten only when TORCH changes, so that a change reinstalls.
.venv/.torch: FORCE | $(UV)
	@echo '$(TORCH)' | cmp -s - $@ || echo '$(TORCH)' > $@

.venv/.installed: pyproject.toml .venv/.torch
	$(UV) pip install --python $(BIN)/python --reinstall-package torch $(TORCH)
	$(UV) pip install --python $(BIN)/python --editable ".[server]" --group dev
	@touch $@
