PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
GENSIM := $(VENV)/gensim-source

.PHONY: demo test unit-test test-oldest gpu-test gpu-benchmark gpu-scaling lint install

demo: install
	$(BIN)/shardvec demo

test: lint $(VENV)/s3
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

unit-test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/unit

# The lowest versions that pyproject.toml allows, but for torch's set, which has a check of its own.
test-oldest: install $(VENV)/s3
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/oldest $$($(BIN)/python -m tests.oldest_versions)
	PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/pytest --numprocesses 2 --dist loadfile $(TESTS)

gpu-test: install
	$(BIN)/pytest --gpu --numprocesses 6

gpu-benchmark: install
	$(BIN)/python -m benchmarks.gpu $(OPTIONS)

gpu-scaling: install
	$(BIN)/python -m benchmarks.gpu.scaling $(OPTIONS)

# mypy follows the package from inside the tree of links that the strict install builds.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/__editable__.shardvec-* && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p shardvec

# Repeated every time, because a strict install does not see new files.
install: $(VENV)/.dependencies
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=strict --editable .

# gensim has no wheel for this Python, and builds only if Cython writes its C files anew. Its
# source lacks the module for edit distances, which nothing here uses.
$(VENV)/.dependencies: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --no-binary gensim --dest $(GENSIM) gensim
	tar --extract --file $(GENSIM)/gensim-*.tar.gz --directory $(GENSIM) --strip-components 1 --exclude '*.c' --exclude '*.cpp'
	echo 'FastSS = editdist = None' > $(GENSIM)/gensim/similarities/fastss.pyx
	$(BIN)/pip install --quiet --constraint constraints.txt $(GENSIM)
	rm -r $(GENSIM)
	$(BIN)/pip install --constraint constraints.txt 'setuptools>=77' --editable '.[dev,faiss,serving,tensorboard,tokenizers,tune]'
	touch $@

# A real S3 server, for the tests of object storage. They are skipped without it.
$(VENV)/s3: | $(VENV)/.dependencies
	if command -v micromamba; then micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server; fi
