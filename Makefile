PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PHOTOS ?= build/photos
SOURCES := trainer plugins accelerators data
BUILD_FILES := pyproject.toml setup.py $(wildcard data/images/*.c)
# These libraries are in the dev extra.
LIGHT_TESTS := $(foreach name,albumentations datasets schedulefree trackers webdataset,tests/ecosystem/test_$(name).py)
HEAVY_TESTS := $(filter-out $(LIGHT_TESTS),$(wildcard tests/ecosystem/test_*.py))
# pip compiles nothing, which saves a minute. So Python must keep the bytecode of what is really imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-ecosystem test-oldest lint docs bench gpu-check clean

demo: $(VENV)/.demo
	$(BIN)/restrike demo

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# Adds the slow tests, and resumes from every save where `test` takes a sample.
test-all: $(VENV)/.dev test-ecosystem
	$(BIN)/pytest -n auto --dist worksteal --all $(ARGS)

# The heavy third-party libraries. Several need torchvision, which brings the torch that it was built for.
test-ecosystem: $(VENV)-ecosystem/.installed
	$(VENV)-ecosystem/bin/pytest -n auto --dist worksteal --all $(HEAVY_TESTS) $(ARGS)

# The oldest supported versions, which are the ones that poptorch needs. torch 2.0.1 runs on Python 3.10 and 3.11.
test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/pytest -n auto --dist worksteal $(addprefix tests/,trainer plugins accelerators released) $(ARGS)

# mypy cannot follow the folder mapping of an editable install, so it gets the same mapping as links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typing && mkdir -p build/typing/restrike
	ln -s $(foreach path,$(wildcard trainer/*) $(filter-out trainer,$(SOURCES)),../../../$(path)) build/typing/restrike
	MYPYPATH=build/typing $(BIN)/mypy -p restrike

# Writes build/site. A broken link or docstring fails it.
docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

# PHOTOS has a folder of JPEGs for each class. torchvision brings the torch that it was built for, so it lives apart.
bench: $(VENV)/.dev $(VENV)-bench/.installed $(filter build/photos,$(PHOTOS))
	$(BIN)/python benchmarks/step_cost.py
	$(BIN)/python benchmarks/loader_cost.py
	$(BIN)/python benchmarks/long_list.py
	$(BIN)/python benchmarks/save_stall.py
	$(BIN)/python benchmarks/resume_cost.py
	$(VENV)-bench/bin/python benchmarks/resume_plot.py build/resume.svg
	$(BIN)/python benchmarks/mix_resume.py
	$(BIN)/python benchmarks/rank_cost.py
	$(BIN)/python benchmarks/jax_step.py
	$(VENV)-bench/bin/python benchmarks/image_throughput.py "$(PHOTOS)"
	$(VENV)-bench/bin/python benchmarks/transform_throughput.py "$(PHOTOS)"
	$(VENV)-bench/bin/python benchmarks/tar_throughput.py "$(PHOTOS)"
	$(BIN)/python benchmarks/tar_s3.py
	$(BIN)/python benchmarks/dali_overhead.py "$(PHOTOS)"
	$(BIN)/python benchmarks/coco_open.py build/coco
	$(BIN)/python benchmarks/coco_memory.py build/coco-small
	$(BIN)/python benchmarks/kill_anywhere.py
	$(BIN)/python benchmarks/kill_anywhere.py --sharded

# Installs nothing. Unless PYTHON is given, it takes $(VENV) if that is there. See docs/reference/gpu.md.
gpu-check:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON)) benchmarks/gpu_check $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-oldest $(VENV)-ecosystem $(VENV)-bench build dist *.egg-info data/images/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/.%: $(BUILD_FILES) constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	touch $@

$(VENV)-oldest/.installed: $(BUILD_FILES) requirements-oldest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement requirements-oldest.txt --editable .
	touch $@

# Mosaic and pytorch-tabular require old versions of the others, and Mosaic's cloud clients are not needed.
$(VENV)-ecosystem/.installed: $(BUILD_FILES) requirements-ecosystem.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement requirements-ecosystem.txt --editable .
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps mosaicml-streaming==0.13.0 pytorch-tabular==1.2.0
	touch $@

$(VENV)-bench/.installed: $(BUILD_FILES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[bench]"
	touch $@

build/photos: | $(VENV)/.dev
	$(BIN)/python benchmarks/make_photos.py $@
