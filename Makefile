PYTHON ?= python3
# What to install as torch: a requirement, then any `uv pip install` options.
TORCH ?= torch
# How many processes run the Python tests.
JOBS ?= 2
FUZZ_SECONDS ?= 600
TARGETS ?= requests sglang-api-requests vllm-native-requests http-requests lifetimes \
	script-files kernels client-streams replies go-demux go-tokenizer go-templates go-replies

BIN := .venv/bin
UV := $(BIN)/uv
KERNELS := $(wildcard python/server/sglang_ref_server/model/ops/native/kernels/*)
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode
# Each process takes a run of neighbouring tests, which share their servers.
PYTEST := $(BIN)/pytest -n $(JOBS) --dist worksteal

export TORCH
# Without cached bytecode, each process that a test starts would compile the whole project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo cluster test test-python test-interop test-full test-gpu lint test-go test-stubs FORCE
.PHONY: engine test-engines fuzz soak survey bench-scaling api-snapshot set-module bench-calibration
.PHONY: bench bench-client bench-cluster bench-pool bench-sim bench-startup bench-training bench-gpu

setup: .venv/.installed

demo: setup
	$(BIN)/python examples/demo.py

cluster: setup
	exec $(BIN)/python examples/cluster.py $(ARGS)

engine: setup
	exec $(BIN)/python -m engines $(NAME) $(ARGS)

# The quick tier. Go runs beside Python, since from empty caches each takes minutes to build.
test:
	$(MAKE) -j2 test-go test-python

# Leaving out tests/interop saves the time of importing other people's libraries.
test-python: lint test-stubs
	$(PYTEST) -m "not interop and not thorough and not slow" --ignore tests/interop

test-interop: setup
	$(PYTEST) -m "(interop or thorough) and not slow"

# Both tiers and the slow tests.
test-full:
	$(MAKE) -j2 test-go lint test-stubs
	$(PYTEST)

# Real SGLang and vLLM, one at a time. ENGINES names some of them.
test-engines: setup
	ENGINES="$(ENGINES)" $(BIN)/pytest tests/engines $(ARGS)

# Installs nothing and needs no network. It fails without a GPU, where the other tiers skip.
test-gpu:
	TEST_DEVICE=cuda PYTHONPATH=python/client:python/server $(PYTHON) -m pytest tests/gpu $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Status 3 means that no Python here can run the generators, and compile.sh has said so.
test-stubs: setup
	./compile.sh --check || test $$? -eq 3

test-go:
	@unformatted=$$(gofmt -l bindings/golang); test -z "$$unformatted" || \
		{ echo "gofmt would change: $$unformatted"; exit 1; }
	go -C bindings/golang/tools build -o ../../../build/staticcheck honnef.co/go/tools/cmd/staticcheck
	cd bindings/golang/tools && go vet ./... && "$(CURDIR)/build/staticcheck" ./...
	set -e; for module in $$(find bindings/golang -name go.mod -not -path '*/tools/*'); do \
		(cd "$${module%/go.mod}" && go vet ./... && "$(CURDIR)/build/staticcheck" ./... && go test -race ./...); \
	done

# Each target takes one core, so `make -j2 fuzz` runs two at once.
fuzz: $(addprefix fuzz-,$(TARGETS))

GO_FUZZ = go -C bindings/golang test -run '^$$' -parallel 1 -fuzzminimizetime 5x -timeout 0 -fuzztime $(FUZZ_SECONDS)s

fuzz-go-demux: FORCE
	$(GO_FUZZ) -fuzz '^FuzzDemux$$' ./scheduler

fuzz-go-tokenizer: FORCE
	$(GO_FUZZ) -fuzz '^FuzzTokenizer$$' ./tokenizer

fuzz-go-templates: FORCE
	$(subst golang,golang/chat,$(GO_FUZZ)) -fuzz '^FuzzTemplate$$' ./internal/jinja

fuzz-go-replies: FORCE
	$(subst golang,golang/chat,$(GO_FUZZ)) -fuzz '^FuzzReplies$$' .

fuzz-%: setup
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest -q tests/fuzz/test_$(subst -,_,$*).py

api-snapshot: setup
	$(BIN)/python -m tests.release.api.snapshot $(ARGS)

# Moves a fork's Go modules to MODULE/bindings/golang. Make hands MODULE over in the environment.
set-module:
	@$(PYTHON) scripts/set_module.py

# Writes docs/reference/families.md, unless ARGS names some model types.
survey: setup
	$(BIN)/python -m tests.survey $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench-scaling: setup
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench: setup
	$(INSTALL) --group bench
	$(BIN)/python -m benchmarks.throughput $(ARGS)
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.transformers_path

# Installs nothing and needs no network.
bench-gpu:
	PYTHONPATH=python/client:python/server $(PYTHON) -m benchmarks.gpu $(ARGS)

bench-client: setup
	$(BIN)/python -m benchmarks.client $(ARGS)

bench-cluster: setup
	$(BIN)/python -m benchmarks.cluster $(ARGS)

bench-pool:
	cd bindings/golang && go test -run '^$$' -bench . $(ARGS) ./pool

bench-sim: setup
	$(BIN)/python -m benchmarks.sim $(ARGS)

bench-calibration: setup
	$(BIN)/python -m benchmarks.calibration $(ARGS)

bench-startup: setup
	$(BIN)/python -m benchmarks.startup

bench-training: setup
	$(BIN)/python -m benchmarks.training $(ARGS)

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install uv

# Rewritten only when TORCH changes, so that a change reinstalls.
.venv/.torch: FORCE | $(UV)
	@echo '$(TORCH)' | cmp -s - $@ || echo '$(TORCH)' > $@

.venv/.has-torch: .venv/.torch
	$(INSTALL) --reinstall-package torch $(TORCH)
	@touch $@

.venv/.installed: pyproject.toml setup.py $(KERNELS) .venv/.has-torch
	$(INSTALL) --reinstall-package sglang-scheduler --editable ".[server]" --group dev
	@touch $@
