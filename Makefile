BIN := .venv/bin
DEV_VERSION := $(shell cat .python-version)
NEWEST_VERSION := 3.15

# Prints the path of the first interpreter whose version is in $(1). Set PYTHON to name one.
# The probe is repeated in /, since here a pyenv shim fails if .python-version is not installed.
find_python = for version in $(1); do for name in $(or $(PYTHON),python$$version python3 python); do \
	for directory in . /; do (cd $$directory && $$name -c "import sys; \
	assert '%d.%d' % sys.version_info[:2] == '$$version'; print(sys.executable)" 2>/dev/null) \
	&& exit; done; done; done; \
	echo "error: Python $(subst $() , or ,$(1)) was not found$(2)." \
	"Install it, or pass its path: make PYTHON=/path/to/python" >&2; exit 1

.PHONY: run test test-newest test-cuda-api lint

run: .venv/installed
	$(BIN)/lambdapack run cholesky --random 8192

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# The frontend and the runtime depend on the interpreter's version.
test-newest: build/newest/installed
	build/newest/bin/pytest -n auto --maxprocesses 4 --dist loadfile \
		tests/test_language*.py tests/test_runtime*.py tests/test_checkpoint*.py

# Checks our CUDA calls against the real packages, and compiles our CUDA kernels. It needs no GPU.
test-cuda-api: .venv/installed-dev
	$(BIN)/pip install --quiet --upgrade --target build/cuda cupy-cuda13x nvidia-cuda-nvrtc
	PYTHONPATH=build/cuda LD_LIBRARY_PATH=build/cuda/nvidia/cu13/lib $(BIN)/pytest -q tests/test_blas_cuda_api.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: setup.cfg .python-version
	@python=$$($(call find_python,$(DEV_VERSION) $(NEWEST_VERSION))) && "$$python" -m venv --clear .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: setup.cfg .python-version
	@python=$$($(call find_python,$(DEV_VERSION), (the tests need h5py, which has no build for later versions))) \
		&& "$$python" -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch .venv/installed $@

build/newest/installed: setup.cfg
	@python=$$($(call find_python,$(NEWEST_VERSION))) && "$$python" -m venv --clear build/newest
	build/newest/bin/pip install --quiet --editable . pytest pytest-xdist
	touch $@
