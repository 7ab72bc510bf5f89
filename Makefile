# `make demo` and `make test` set up all that they need in .venv.
# With PYTHON=python they use that interpreter as it is, and install nothing.
PYTHON ?= .venv/bin/python
RESULTS ?= results
# The release that CI tests. The package itself takes any from 2.11 on.
TORCH ?= torch==2.16.0
export FASTREC_PEERS ?= $(CURDIR)/.peers
PEER_rectools := rectools[torch]==0.19.*
PEER_replay := replay-rec[torch]==0.22.*
# The newest that each runs on.
PYTHON_rectools := 3.13
PYTHON_replay := 3.14

ENV := $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
CSRC := $(wildcard csrc/*.* csrc/*/*.* tests/shim/*.h tests/shim/*.cu)
TOOL := $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))

.PHONY: demo test lint format build bench peers figures large processes kills gpu-compile gpu-check gpu-rehearse

demo: build
	$(PYTHON) -m fastrec demo

test: build lint
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(ENV)
	$(TOOL)ruff check .
	$(TOOL)ruff format --check .
	$(TOOL)clang-format --dry-run --Werror $(CSRC)
	$(TOOL)mypy
	$(TOOL)lint-imports

format: $(ENV)
	$(TOOL)ruff format .
	$(TOOL)ruff check --fix .
	$(TOOL)clang-format -i $(CSRC)

# Compiles only if a source is newer than the extension.
build: $(ENV)
	$(PYTHON) setup.py -q build_ext --inplace

bench: build
	mkdir -p $(RESULTS)
	$(PYTHON) -m pytest -q bench --table $(RESULTS)/bench.md --benchmark-autosave

# RecTools and RePlay pin other libraries, so each gets an environment of its own.
# RecTools is also timed after `accelerate`, so its Python needs the extension too.
peers: $(FASTREC_PEERS)/rectools/installed $(FASTREC_PEERS)/replay/installed
	NVCC= $(FASTREC_PEERS)/rectools/bin/python setup.py -q build_ext --inplace

$(FASTREC_PEERS)/%/installed:
	PYENV_VERSION=$(PYTHON_$*) python$(PYTHON_$*) -m venv $(@D)
	$(@D)/bin/pip install -q '$(TORCH)' pybind11 setuptools '$(PEER_$*)'
	touch $@

# Measures all that docs/benchmarks.md shows, and rewrites it. A missed target is a figure like any other.
figures: build peers
	test -d "$(FASTREC_DATA)"
	rm -f docs/benchmarks.csv
	-TORCHINDUCTOR_COMPILE_THREADS=1 $(PYTHON) -m pytest -q --tb=short --benchmark-quiet --csv docs/benchmarks.csv -k 'cpu and not quality' \
	  $(patsubst %,bench/test_%.py,epoch serving ops jobs dumn acf catalogue)
	$(PYTHON) -m bench.page

large: build
	$(PYTHON) -m bench.large

# Two processes against one.
processes: build
	$(PYTHON) -m bench.scale

kills: build
	$(PYTHON) -m bench.kills 20

gpu-compile: build
	$(PYTHON) -m tests.gpu_compile --all

# STAGES="build tests" runs only those.
gpu-check: $(ENV)
	$(PYTHON) -m bench.gpu --output-directory $(RESULTS) $(STAGES)

gpu-rehearse: $(ENV)
	$(PYTHON) -m bench.gpu --output-directory $(RESULTS)/rehearsal --rehearse $(STAGES)

.venv/installed: pyproject.toml .python-version
	python3 -m venv --clear .venv
	.venv/bin/pip install -q --no-compile '$(TORCH)' -e '.[dev]'
	touch $@
