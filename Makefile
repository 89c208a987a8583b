PYTHON ?= python3
BIN := .venv/bin
# The install compiles nothing. If Python may not keep what it compiles either, each process takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: reproduce test lab refresh api check-stored lock

# For example: make reproduce ARGS="01 -p seeds 0"
reproduce: .venv/ready
	$(BIN)/cotlab reproduce $(ARGS)

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

lab: .venv/ready
	$(BIN)/cotlab notebooks --open

# Regenerate the published tables, figures, notebook outputs and results page from results/stored. ARGS may list notebooks.
refresh: .venv/ready
	$(BIN)/python scripts/publish.py $(ARGS)

# Regenerate docs/api.md from the docstrings.
api: .venv/ready
	$(BIN)/python scripts/api_page.py

# After an edit to the core: check that no number changed, and put results/stored back in use.
check-stored: .venv/ready
	$(BIN)/python scripts/stamp_published.py

# Record the versions that are installed. CUDA's libraries follow from torch's version, and are left out.
lock:
	echo "# The versions that are tested. \`make lock\` writes this file." > requirements.lock
	$(BIN)/python -m pip list --format freeze --exclude-editable | grep -viE '^(pip|setuptools|nvidia-.*|cuda-.*|triton)==' | sed 's/+cpu$$//' >> requirements.lock

.venv/ready: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint requirements.lock --editable ".[dev]"
# Compile what the notebooks import. The first one would otherwise be slow, and show a dependency's warning.
	$(BIN)/python -W ignore -c "import reasoning_gym, cotlab.study"
	touch $@
