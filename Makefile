PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
FRAMEWORKS := .venv/frameworks
# timm needs torchvision, and that a build of PyTorch of several GB, so it has an environment of its own.
VISION := .venv/vision
# Without its dependencies: beside NumPy, it has only the package that sends its telemetry.
OPENVINO := .venv/openvino
REAL_BENCHMARKS := benchmarks/audit.py benchmarks/frameworks.py benchmarks/photographs.py benchmarks/unfamiliar.py benchmarks/errors.py benchmarks/natural_shifts.py benchmarks/watch.py benchmarks/refit.py benchmarks/serving.py benchmarks/text.py benchmarks/text_audit.py benchmarks/text_speed.py
BENCHMARKS := $(sort $(filter-out benchmarks/_% benchmarks/study.py $(REAL_BENCHMARKS),$(wildcard benchmarks/*.py)))

# Container images often set this, and each of the tests' many processes would then compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# pip alone would fetch and unpack one file at a time. It still fetches, since uv ignores pip's settings.
define install
	rm -rf .venv/wheels
	$(BIN)/pip install --quiet uv==0.13.15
	grep '^[A-Za-z]' $(1) | tr '\n' '\0' | xargs -0 -n 20 -P 4 $(BIN)/pip download --quiet --no-deps --dest .venv/wheels
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-config --cache-dir .venv/wheels/unpacked \
		--no-deps --no-index --find-links .venv/wheels --requirement $(1)
	rm -r .venv/wheels
endef

.PHONY: help study lint test lab env reference beyond-images settings-page release-check benchmark real-check real-benchmark

help:
	@echo "make study          Run the full replication study, and write runs/paper/report.html."
	@echo "make test           Lint, check types, and run the tests, which include a quick run of the study."
	@echo "make lint           Only lint and check types."
	@echo "make lab            Open the notebooks in JupyterLab. Start with tutorial.ipynb."
	@echo "make env            Only create .venv and download the data. The other targets do this when they need to."
	@echo "make reference      Copy the results in runs/paper into data/, figures/, docs/, the notebooks and the README."
	@echo "make beyond-images  Repeat the paper's experiment on text and tabular data (needs NEUROPROFILE_REAL)."
	@echo "make settings-page  Regenerate the tables in docs/settings.md from the descriptions of the settings."
	@echo "make release-check  Run the slow tests: other seeds and models, fresh installs, conda and OpenVINO."
	@echo "make benchmark      Measure the speed of this library, and compare it with other libraries."
	@echo "make real-check     Run the tests on public models and photographs (needs NEUROPROFILE_REAL)."
	@echo "make real-benchmark Benchmark speed, memory and detection quality on public models (needs NEUROPROFILE_REAL)."
	@echo ""
	@echo "NEUROPROFILE_REAL is an environment variable that names a folder of public data: see docs/contributing.md."

study: env
	$(BIN)/neuroprofile run --preset paper --out runs/paper

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(INSTALLED)
	$(MAKE) --jobs 2 $(FRAMEWORKS) lint env
# Two workers fill the cores. Further threads would only spin while they wait for one.
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lab: env
	$(BIN)/jupyter-lab --ContentsManager.preferred_dir=notebooks $(if $(filter 0,$(shell id -u)),--allow-root)

env: $(INSTALLED)
	$(BIN)/python -m neuroprofile.data

reference: $(INSTALLED)
	$(BIN)/python scripts/reference.py runs/paper

beyond-images: $(FRAMEWORKS)
	$(BIN)/python scripts/beyond_images.py

settings-page: $(INSTALLED)
	$(BIN)/python scripts/settings_page.py

release-check: env $(FRAMEWORKS) $(OPENVINO)/installed $(if $(NEUROPROFILE_REAL),real-check)
	$(BIN)/pytest -m release --verbose --numprocesses 2 --dist loadfile --ignore-glob 'tests/release/test_real_*.py'

real-check: $(VISION)/installed
	$(VISION)/bin/pytest -m release --verbose --capture no tests/release/test_real_*.py

real-benchmark: $(VISION)/installed
	@for script in $(REAL_BENCHMARKS); do echo "$$script"; $(VISION)/bin/python "$$script" || exit 1; done

benchmark: env
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[benchmark]'
	@for script in $(BENCHMARKS); do echo "$$script"; $(BIN)/python "$$script" || exit 1; done

$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "neuroprofile needs Python 3.11 or newer, and $(PYTHON) is not that. Name one: make PYTHON=python3.12" >&2; \
		exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
# The pins are complete for Python 3.11 on Linux, so pip resolves only where something is left missing.
	$(call install,requirements.txt)
	$(BIN)/pip check > /dev/null || $(BIN)/pip install --quiet --no-compile --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(FRAMEWORKS): requirements-frameworks.txt $(INSTALLED)
	$(call install,$<)
	$(BIN)/pip check > /dev/null || $(BIN)/pip install --quiet --no-compile --requirement $<
	touch $@

$(OPENVINO)/installed: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OPENVINO) openvino==2026.5.1
	touch $@

$(VISION)/installed: $(INSTALLED)
	$(PYTHON) -m venv $(VISION)
	$(VISION)/bin/pip install --quiet --constraint requirements.txt --editable '.[study,hf,onnx,tflite,parquet,export,bulk]' \
		albumentations cleanlab datasets playwright ppi-python psutil pytest pytorch-ood==0.4.0
	touch $@
