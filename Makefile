PYTHON ?= python3
BIN := .venv/bin
RUNTIME := $(CURDIR)/.venv-runtime/bin
# Mesa's software Vulkan driver stands in for a GPU. Unoptimised, its shaders compile four times as fast.
ON_GPU := VK_DRIVER_FILES=$(CURDIR)/build/mesa/driver.json LD_LIBRARY_PATH=$(CURDIR)/build/mesa/loader \
	ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 GALLIVM_PERF=nopt OMP_NUM_THREADS=1
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: demo notebook notebook-outputs test test-runtime test-slow test-gpu properties test-install bindings bench bench-scale campaign campaign-gpu campaign-locate campaign-onnx campaign-repair campaign-verdicts constants margins fuzz

demo: .venv/installed
	$(BIN)/inspector demo

# JupyterLab refuses to run as root, as one is in most containers, unless it is told to.
notebook: .venv/installed-notebook
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks/first_look.ipynb $(JUPYTER_FLAGS)

notebook-outputs: .venv-runtime/installed-kernel
	PATH="$(RUNTIME):$$PATH" python tests/support/documents.py

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

# Fresh captures on the real runtime. ExecuTorch looks for its flatc on the PATH.
test-runtime: .venv-runtime/installed build/arm64/unpacked test-gpu
	PATH="$(RUNTIME):$$PATH" OMP_NUM_THREADS=1 pytest -q -n auto --dist worksteal tests/live

test-slow: .venv-runtime/installed-kernel
	PATH="$(RUNTIME):$$PATH" OMP_NUM_THREADS=1 pytest -q -n auto --dist worksteal -m slow tests/live

test-gpu: .venv-litert/installed build/mesa/installed
	$(ON_GPU) .venv-litert/bin/pytest -q -n auto --dist loadfile tests/gpu

# The promises of locate on many generated cases, with a new seed each time.
properties: .venv/installed-dev
	EXAMPLES=$(or $(EXAMPLES),500) OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto tests/locating/test_properties.py

test-install: .venv/installed
	PYTHON=$(PYTHON) bash tests/install.sh

bindings: .venv-runtime/installed
	$(RUNTIME)/flatc --python --gen-onefile --gen-all --gen-object-api -o tests/support/bindings schema/etdump.fbs
	$(RUNTIME)/python schema/generate.py

# prompts.py needs espeak-ng, which speaks to Whisper.
bench: .venv-runtime/installed
	$(RUNTIME)/python $(INSTALL) scipy
	for name in speed cost own_work compare advice tokens prompts steps; do PATH="$(RUNTIME):$$PATH" python benchmarks/$$name.py || exit; done

# Its captures take 20 GB of disk, and the largest needs over 8 GB of memory to make.
bench-scale: .venv-runtime/installed
	$(RUNTIME)/python $(INSTALL) playwright
	for name in scale report batch false_alarms; do PATH="$(RUNTIME):$$PATH" python benchmarks/$$name.py || exit; done

campaign: .venv-runtime/installed
	PATH="$(RUNTIME):$$PATH" python benchmarks/campaign.py capture
	PATH="$(RUNTIME):$$PATH" python benchmarks/campaign.py score

# Takes hours. ExecuTorch 1.5.1 crashes on OpenVINO 2026, and other releases of nncf do not import beside these two.
campaign-locate: .venv-runtime/installed
	$(RUNTIME)/python $(INSTALL) openvino==2025.4.1 nncf==3.2.0
	for work in run score time; do PATH="$(RUNTIME):$$PATH" python benchmarks/locate.py $$work || exit; done

# Takes about an hour.
campaign-verdicts: .venv-runtime/installed
	for work in run score; do PATH="$(RUNTIME):$$PATH" OMP_NUM_THREADS=1 python benchmarks/verdicts.py $$work || exit; done

campaign-gpu: .venv-litert/installed build/mesa/installed build/mediapipe/unpacked
	$(ON_GPU) .venv-litert/bin/python benchmarks/litert_files.py build/mediapipe
	for work in run score; do $(ON_GPU) .venv-litert/bin/python benchmarks/gpu_sweep.py $$work $(or $(SEEDS),2000 2051) || exit; done

campaign-onnx: .venv-runtime/installed
	$(RUNTIME)/python $(INSTALL) polygraphy
	for name in onnx_nodes onnx_files; do PATH="$(RUNTIME):$$PATH" python benchmarks/$$name.py || exit; done

# It needs espeak-ng, which speaks to Whisper. Without its dependencies, NNCF sends no telemetry.
campaign-repair: .venv-runtime/installed
	$(RUNTIME)/python $(INSTALL) scipy scikit-learn rich psutil 'pydot<=3.0.4'
	$(RUNTIME)/python $(INSTALL) --no-deps nncf==3.4.0
	PATH="$(RUNTIME):$$PATH" OMP_NUM_THREADS=1 python benchmarks/repair.py

constants: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/altered_constants.py

margins: .venv/installed
	$(BIN)/python benchmarks/margins.py

fuzz: .venv/installed-dev
	$(BIN)/python $(INSTALL) atheris
	for reader in dump record program log onnx tflite pt2 capture profile; do $(BIN)/python tests/support/fuzzing/fuzz.py $$reader 600 || exit; done

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable .
	touch $@

.venv/installed-notebook: .venv/installed
	$(BIN)/python $(INSTALL) --editable '.[notebook]'
	touch $@

.venv/installed-dev: .venv/installed-notebook
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	touch $@

.venv-runtime/installed: .venv/installed
	PYTHON=$(PYTHON) bash tests/make_venv.sh .venv-runtime
	$(RUNTIME)/python $(INSTALL) --editable '.[onnxruntime]' executorch==1.5.1 transformers pytest-xdist nbclient
	$(RUNTIME)/python $(INSTALL) --no-deps tosa-tools==2026.5.0  # for Arm's quantizer. It pins an old NumPy
	touch $@

.venv-runtime/installed-kernel: .venv-runtime/installed
	$(RUNTIME)/python $(INSTALL) ipykernel
	touch $@

# litert-torch pins older releases of pydantic and typing-extensions, so it has an environment of its own.
.venv-litert/installed: .venv/installed
	PYTHON=$(PYTHON) bash tests/make_venv.sh .venv-litert
	.venv-litert/bin/python $(INSTALL) --editable '.[litert-torch,webgpu]' \
		litert-torch==0.10.0 ai-edge-litert==2.3.0 onnxruntime-ep-webgpu==0.4.0 pytest-xdist
	touch $@

# Only the loader goes on the library path, since the driver's own libstdc++ would replace torch's.
build/mesa/installed:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge mesa-lavapipe libvulkan-loader
	mkdir $(@D)/loader
	ln -s ../lib/libvulkan.so.1 $(@D)/loader
	cp $(@D)/share/vulkan/icd.d/lvp_icd.*.json $(@D)/driver.json
	touch $@

build/mediapipe/unpacked: | .venv/installed
	$(BIN)/python -m pip download --quiet --no-deps --dest $(@D) mediapipe==0.10.21
	$(BIN)/python -m zipfile --extract $(@D)/mediapipe-0.10.21-*.whl $(@D)
	touch $@

# The headers and libraries that tests/support/capturing/arm64.py builds against.
build/arm64/unpacked: | .venv-runtime/installed
	$(RUNTIME)/python -m pip download --quiet --no-deps --only-binary=:all: --platform manylinux_2_28_aarch64 \
		--dest $(@D) executorch==1.5.1
	$(RUNTIME)/python -m zipfile --extract $(@D)/executorch-1.5.1-*.whl $(@D)
	touch $@
