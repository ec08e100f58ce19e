PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
DEVELOPING := .venv/installed-for-development

.PHONY: setup serve test test-slow check format sdk pins

serve: $(INSTALLED)
	$(BIN)/graphmill serve examples/affine.json $(FLAGS)

setup: $(DEVELOPING)

test: $(DEVELOPING)
	$(BIN)/pytest -q -m "not slow"

test-slow: $(DEVELOPING)
	$(BIN)/pytest -q -m slow --timeout 1200

check: $(DEVELOPING)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(DEVELOPING)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

sdk:
	PYTHON=$(PYTHON) openapi/make-sdks

# Keeps the versions that are pinned already; `make pins FLAGS=--upgrade` moves them on.
# The two CUDA extras need different versions of one package, so each has a file for what it adds.
pins: $(DEVELOPING)
	$(BIN)/uv pip compile pyproject.toml --extra development --universal --python-version 3.11 \
		--no-header --no-annotate --no-strip-markers --quiet --output-file requirements.txt $(FLAGS)
	for extra in cuda12 cuda13; do \
		$(BIN)/uv pip compile pyproject.toml --extra $$extra --constraint requirements.txt --python-version 3.11 \
			--python-platform x86_64-manylinux_2_28 --no-header --no-annotate --quiet \
			--output-file requirements-$$extra.txt $(FLAGS) \
			&& sed -i -E '/^(cuda|cupy|nvidia)-/!d' requirements-$$extra.txt || exit 1; \
	done

$(INSTALLED): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable .
	touch $@

$(DEVELOPING): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable ".[development]"
	touch $@
