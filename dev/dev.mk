# What contributors build and run. The Makefile includes this.

# ---- The source emulator. SANITIZE=address,undefined builds it, and all host code, with those sanitizers.

# Each family takes a while to compile, so a test run without the slow tests builds only two.
QUICK_TEST := $(if $(SLOW)$(CI),,$(filter test,$(GOALS)))
export EMU_FAMILIES ?= gfx942 gfx1100 $(if $(QUICK_TEST),,gfx906 gfx908 gfx950 gfx1030 gfx1201 sm80)
DEFINES_sm80 := -DLLMHIP_NVIDIA
COMMAND_emu = $(CXX) -x c++ -std=c++17 -fno-strict-aliasing -fno-exceptions $(CXXFLAGS) $(WARNINGS) -Wno-psabi \
    -Wno-unknown-pragmas $(SANITIZERS)

EMULATOR := $(patsubst %.cpp,$(BUILD)/emu/%.o,$(filter-out %/open.cpp,$(wildcard dev/emulator/*.cpp)))
$(BUILD)/emu/%.o: %.cpp $(BUILD)/emu.command
	$(call compile,$(COMMAND_emu) -O3)

define emulated_family
EMULATED_KERNELS += $(KERNELS:llmc/gpu/%.hip=$(BUILD)/emu/$1/%.o)
$(BUILD)/emu/$1/%.o: llmc/gpu/%.hip $(BUILD)/emu.command
	$$(call compile,$$(COMMAND_emu) -include dev/emulator/primitives.h $(or $(DEFINES_$1),-D__$1__) -Dgpu=$1 -Dgpu_open=gpu_open_$1)
endef
$(foreach family,$(EMU_FAMILIES),$(eval $(call emulated_family,$(family))))

COMMAND_families = $(EMU_FAMILIES)
$(BUILD)/train_gpt2emu: $(TRAINER)
$(BUILD)/op_server_emu: $(OP_SERVER)
$(BUILD)/train_gpt2emu $(BUILD)/op_server_emu: $(EMULATED_KERNELS) $(BUILD)/emu/dev/emulator/open.o $(BUILD)/families.command
$(BUILD)/emulator_probe: $(BUILD)/emu/tests/kernels/emulator_probe.o $(BUILD)/host/llmc/base/fail.o $(BUILD)/host/llmc/base/arena.o
$(BUILD)/train_gpt2emu $(BUILD)/op_server_emu $(BUILD)/emulator_probe: $(EMULATOR)
	$(call link,$(CXX) -rdynamic)

$(BUILD)/rccl/librccl.so.1: dev/rccl_stand_in.c llmc/ranks/rccl_api.h
	@mkdir -p $(@D) && echo "  link    $@"
	$(Q)$(CC) -std=gnu11 -D_GNU_SOURCE -O2 $(WARNINGS) -shared -fPIC $< -o $@

# ---- Fuzzing. tests/trainer/test_fuzzing.py makes the seeds and runs it.

FUZZED := $(wildcard $(addprefix llmc/,base/*.c data/*.c formats/*.c model/*.c optim/zscore.c ranks/ranks.c report/report.c \
    job/prompt.c job/settings.c))
$(BUILD)/fuzz_readers: dev/fuzz_readers.c $(FUZZED) $(wildcard llmc/*.h llmc/*/*.h)
	@mkdir -p $(@D) && echo "  link    $@"
	$(Q)$(call LLVM_TOOL,clang) -std=gnu11 -D_GNU_SOURCE -Illmc -O1 -g $(WARNINGS) -fsanitize=fuzzer,address,undefined \
	    -fno-sanitize-recover=all -ffunction-sections -fuse-ld=lld -Wl,--gc-sections $(filter %.c,$^) -lm -o $@ \
	    $(foreach name,host_allocate free fopen fclose,-Xlinker --wrap=$(name))

# ---- Python

VENV ?= .venv
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	@touch $@

-include dev/amd/amd.mk

# ---- Tests and linters

LLVM_TOOL = $(or $(shell command -v $1-19),$1)
C_SOURCES := $(wildcard *.hip $(foreach folder,llmc llmc/* llmc/gpu/arch dev dev/* dev/amd/* tests/*,$(folder)/*.[ch] $(folder)/*.hip $(folder)/*.cpp))

test: $(VENV)/installed $(BUILD)/train_gpt2 $(BUILD)/train_gpt2emu
	$(VENV)/bin/python -m pytest -n auto --dist worksteal $(if $(QUICK_TEST),-m "not slow") $(PYTEST_FLAGS)

TIDIED := $(addprefix tidy/,train_gpt2.hip $(filter-out llmc/cpu/isa_avx% llmc/cpu/isa_neon.c,$(HOST_SOURCES)))
.PHONY: lint-python $(TIDIED)

lint: lint-python $(TIDIED)
	$(call LLVM_TOOL,clang-format) --dry-run --Werror $(C_SOURCES)
lint-python: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
$(TIDIED): tidy/%:
	$(Q)$(call LLVM_TOOL,clang-tidy) --quiet $* -- -x c -std=gnu11 -D_GNU_SOURCE -Illmc $(FLAGS_mpi)

# ---- Measurements. These need your own PyTorch, built for your GPU: PYTHON names the interpreter that has it.

GPU_SUFFIX = $(if $(AMD_GPUS),amd,$(if $(shell nvidia-smi -L 2>/dev/null),cu))

# pip compiles llama.cpp for this CPU, in a few minutes. A cached build could be for another.
$(VENV)/llama-cpp: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --no-cache-dir --no-binary llama-cpp-python llama-cpp-python
	@touch $@

bench: train_gpt2 $(VENV)/llama-cpp
	$(VENV)/bin/python -m dev.bench ./train_gpt2 $(BENCH_FLAGS)

gpu-check:
	$(if $(GPU_SUFFIX),,$(error No AMD or NVIDIA GPU was found. "make test" checks the kernels under the emulator))
	$(MAKE) train_gpt2$(GPU_SUFFIX) $(BUILD)/op_server_$(GPU_SUFFIX)
	PYTHONPATH=python $(PYTHON) -m dev.gpu_check ./train_gpt2$(GPU_SUFFIX) $(BUILD)/op_server_$(GPU_SUFFIX) \
	    --output $(BUILD)/gpu-check $(CHECK_FLAGS)
