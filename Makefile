PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
NEWEST := build/newest-python
MERGEKIT := build/mergekit
# Files keep their order. xdist would put those with few tests last, and so end with the browser's on one core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
BENCHMARKS ?= merge combine quantised opening wide reshape convert advisor checks stats runs explorer remote cluster

.PHONY: lab test test-exhaustive test-peers test-newest s3-server fuzz lint benchmarks screenshots tables

lab: .venv/installed
	$(BIN)/ckptlab lab $(ARGS)

test: .venv/installed
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-exhaustive: .venv/installed
	$(PYTEST) -m exhaustive $(ARGS)

test-peers: .venv/installed .venv-peers/installed
	$(BIN)/python -m pytest tests/peers $(ARGS)

# The readers lean on the standard library's zipfile and pickle, which change. torch lags behind Python, so these are
# the tests that need none. The environment is made anew, so that it is the newest each time.
test-newest:
	rm -rf $(NEWEST)
	micromamba create --quiet --yes -p $(CURDIR)/$(NEWEST) -c conda-forge python pip
	$(NEWEST)/bin/python -m pip install --quiet --only-binary :all: fsspec numpy pandas pyarrow pytest s3fs tqdm zlib-ng
	$(NEWEST)/bin/python -m pytest tests/analysis/test_damage.py tests/storage/test_folders.py tests/test_healthy.py $(ARGS)

# For the tests and the benchmark of S3.
s3-server:
	command -v weed || test -x build/seaweedfs/bin/weed || \
		micromamba create --quiet --yes -p $(CURDIR)/build/seaweedfs -c conda-forge seaweedfs

fuzz: .venv/installed
	$(BIN)/pip install --quiet atheris
	mkdir -p build/fuzz
	$(BIN)/python tests/fuzz.py -max_total_time=300 -timeout=10 -rss_limit_mb=2000 -artifact_prefix=build/fuzz/ $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: .venv/installed .venv-peers/installed $(MERGEKIT)/installed s3-server
	set -e; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(ARGS); done

# Rewrites the manual's tables of options and hints from their declarations.
tables: .venv/installed
	$(BIN)/python tests/test_options.py

screenshots: .venv/installed
	$(BIN)/python benchmarks/screenshots.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q ckptlab
	touch $@

# The real frameworks, kept apart from the project. DeepSpeed's build looks for torch, so torch comes first.
.venv-peers/installed: requirements-peers.txt requirements-torchtitan.txt constraints.txt
	test -x $(PEERS)/pip || $(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet -c constraints.txt torch setuptools wheel ninja
	$(PEERS)/pip install --quiet -c constraints.txt -r requirements-peers.txt
	$(PEERS)/pip install --quiet --upgrade --no-deps --target .venv-peers/torchtitan -r requirements-torchtitan.txt
	touch $@

# The peer of benchmarks/combine.py. It borrows torch and transformers from the frameworks' environment.
$(MERGEKIT)/installed: .venv-peers/installed
	$(PYTHON) -m venv $(MERGEKIT)
	echo $(CURDIR)/.venv-peers/lib/python*/site-packages > $$(echo $(MERGEKIT)/lib/python*/site-packages)/peers.pth
	$(MERGEKIT)/bin/pip install --quiet -c constraints.txt mergekit==0.1.5
	touch $@
