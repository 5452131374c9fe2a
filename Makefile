# make train_gpt2amd   HIP and CPU. AMDGPU_TARGETS="gfx1100 gfx942" or =all; ROCM_PATH; HIPCC
# make train_gpt2cu    the same kernels for NVIDIA, and CPU. CUDA_ARCH=90; NVCC
# make train_gpt2      CPU only
# make train_gpt2emu   the GPU kernels under the source emulator, as the family in $LLMHIP_EMU_ARCH
# Each of the four can run as several ranks under MPI, if MPICC (mpicc) is there.
# make test lint bench gpu-check clean

BUILD ?= build
CFLAGS ?= -O3
CXXFLAGS ?= -O2
NVCC ?= nvcc
PYTHON ?= python3
WARNINGS := -Wall -Wextra $(if $(CI),-Werror)
SANITIZERS := $(if $(SANITIZE),-g1 -fsanitize=$(SANITIZE) -fno-sanitize-recover=all)

MAKEFLAGS += --no-builtin-rules $(if $(filter 0,$(MAKELEVEL)),-j$(shell getconf _NPROCESSORS_ONLN))
.DELETE_ON_ERROR:
.DEFAULT_GOAL := train_gpt2amd
.PHONY: test lint bench gpu-check clean FORCE
GOALS := $(or $(MAKECMDGOALS),$(.DEFAULT_GOAL))
Q := $(if $(V),,@)

# Runs the compiler in $1 on $<, and names it unless it is host code, which is quick. V=1 shows the command.
compile = $(Q)mkdir -p $(@D) && $(if $(filter $(BUILD)/host/%,$@),,echo "  compile $@" &&) $1 $(FLAGS_$(*F)) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
link = $(Q)echo "  link    $@" && $1 $(LDFLAGS) $(SANITIZERS) $(filter %.o,$^) $2 $(HOST_LIBRARIES) -pthread -o $@

# Objects depend on a file that holds their command, so that a change of variables rebuilds them.
quoted = '$(subst ','\'',$1)'
$(BUILD)/%.command: FORCE
	@mkdir -p $(@D) && echo $(call quoted,$(COMMAND_$*) $(LDFLAGS)) > $@.new && \
	    { cmp -s $@.new $@ && rm $@.new || mv $@.new $@; }
.PRECIOUS: $(BUILD)/%.command

# The trainers are built in $(BUILD) and copied here.
TRAINERS := train_gpt2 train_gpt2amd train_gpt2cu train_gpt2emu
$(TRAINERS): %: $(BUILD)/% FORCE
	@cmp -s $< $@ || { cp $< $<.copy && mv $<.copy $@; }

# ---- Host code and the CPU back end

COMMAND_host = $(CC) -std=gnu11 -D_GNU_SOURCE -Illmc -ffp-contract=fast -pthread $(CFLAGS) $(WARNINGS) $(SANITIZERS)
MACHINE := $(shell $(CC) -dumpmachine)
ISAS := portable $(if $(filter x86_64%,$(MACHINE)),avx2 avx512 avx512_bf16) $(if $(filter aarch64% arm64%,$(MACHINE)),neon)
FLAGS_isa_avx2 := -mavx2 -mfma
FLAGS_isa_avx512 := -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma
FLAGS_isa_avx512_bf16 = $(FLAGS_isa_avx512) $(shell $(CC) -mavx512bf16 -E -x c /dev/null >/dev/null 2>&1 && echo -mavx512bf16)

# MPI is used if $(MPICC) has its header and builds for the same machine. MPICC= or llm.c's NO_USE_MPI=1 leaves it out.
MPICC ?= $(if $(NO_USE_MPI)$(NO_MULTI_GPU),,mpicc)
MPI := $(if $(MPICC),$(shell $(MPICC) -E -include mpi.h -x c /dev/null >/dev/null 2>&1 && \
    $(MPICC) -dumpmachine | grep -q ^$(firstword $(subst -, ,$(MACHINE))) && $(MPICC) -show))
FLAGS_mpi := $(patsubst -I%,-isystem%,$(filter -I%,$(MPI)))
COMMAND_mpi := $(filter -L% -l%,$(MPI)) $(patsubst -L%,-Xlinker -rpath=%,$(filter -L%,$(MPI)))
HOST_LIBRARIES := $(COMMAND_mpi) -ldl -lm

HOST_SOURCES := $(filter-out llmc/cpu/isa_% llmc/gpu/% llmc/ranks/mpi%,$(wildcard llmc/*/*.c)) \
    $(ISAS:%=llmc/cpu/isa_%.c) llmc/ranks/$(if $(MPI),mpi,mpi_absent).c
HOST := $(HOST_SOURCES:%.c=$(BUILD)/host/%.o) $(BUILD)/host/builtin_text.o
TRAINER := $(BUILD)/host/train_gpt2.o $(HOST)
OP_SERVER := $(BUILD)/host/dev/op_server.o $(filter $(addprefix $(BUILD)/host/llmc/,base/% cpu/% machine/%),$(HOST))
NO_GPU := $(BUILD)/host/llmc/gpu/absent.o
KERNELS := $(wildcard llmc/gpu/*.hip)

# The tuner's cache is good for one version of the kernels.
KERNEL_SOURCES := $(sort $(KERNELS) $(wildcard llmc/gpu/*.h llmc/gpu/arch/*.h llmc/machine/targets.h))
FLAGS_tuner = -DLLMHIP_KERNELS_CHECKSUM=$(firstword $(shell cat $(KERNEL_SOURCES) | cksum))u
$(BUILD)/amd/tuner.o $(BUILD)/cu/tuner.o: $(KERNEL_SOURCES)

$(BUILD)/host/%.o: %.c $(BUILD)/host.command
	$(call compile,$(COMMAND_host))
$(BUILD)/host/train_gpt2.o: train_gpt2.hip $(BUILD)/host.command
	$(call compile,$(COMMAND_host) -x c)
$(BUILD)/host/llmc/ranks/mpi.o $(BUILD)/host/llmc/ranks/mpi_absent.o: $(BUILD)/mpi.command
$(BUILD)/host/builtin_text.o: $(BUILD)/builtin_text.c $(BUILD)/host.command
	$(call compile,$(COMMAND_host))

# What the trainer learns from when it has no data.
$(BUILD)/builtin_text.c: $(sort $(wildcard README.md docs/*.md docs/*/*.md llmc/*.[ch] llmc/*/*.[ch] llmc/gpu/*.hip)) train_gpt2.hip
	@mkdir -p $(@D) && { echo 'const unsigned char builtin_text[] = {'; \
	    cat $^ | tr -s ' ' | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g'; \
	    echo '}; const int builtin_text_length = sizeof builtin_text;'; } > $@

$(BUILD)/train_gpt2: $(TRAINER)
$(BUILD)/op_server_cpu: $(OP_SERVER)
$(BUILD)/train_gpt2 $(BUILD)/op_server_cpu: $(NO_GPU)
	$(call link,$(CC))

# ---- AMD

comma := ,
FIND_HIP := llmc/gpu/find_hip.sh
# The kernels use compiler builtins alone, so they need neither ROCm's device libraries nor its device headers.
# Version 4 of the code object is what Debian's HIP 5.2 reads, and later runtimes read it too.
HIP_LANGUAGE := -x hip -std=c++17 -O3 -nogpulib -nogpuinc -D__HIP_PLATFORM_AMD__ -mcode-object-version=4
# Packed fp32 instructions slow the matrix core down and spill. LEAST_WAVES is a register budget, not a promise.
HIP_LANGUAGE += -fno-slp-vectorize -Wno-pass-failed
WSL := $(shell $(FIND_HIP) wsl)
ifeq ($(WSL),)
HIP_INSTALL := install ROCm 6 or 7 and set ROCM_PATH, or for a card up to RDNA 2 or MI250: \
    sudo apt install clang-19 lld-19 libamdhip64-dev
else
HIP_INSTALL := as this is WSL2, install AMD's Windows driver for WSL2 and the WSL build of ROCm
endif

find_hip = $(shell $(foreach name,HIPCC ROCM_PATH HIP_LANGUAGE,$(name)=$(call quoted,$($(name)))) \
    PROBE_LOG=$(BUILD)/hip_probe.log $(FIND_HIP) $1)
targets_in = $(sort $(patsubst --offload-arch=%,%,$(filter --offload-arch=%,$1)))
undescribed = $(strip $(foreach target,$1,$(filter-out $(DESCRIBED),$(firstword $(subst :, ,$(target))))))

ifneq ($(filter %amd gpu-check,$(GOALS)),)
DESCRIBED := $(shell $(FIND_HIP) described)
AMD_GPUS := $(call find_hip,gpus)
ifneq ($(AMDGPU_TARGETS),)
NAMED := $(subst ;, ,$(subst $(comma), ,$(AMDGPU_TARGETS)))
NEEDED := $(sort $(filter-out all,$(NAMED)))
WANTED := $(if $(filter all,$(NAMED)),$(shell $(FIND_HIP) all))
else
# A GPU that llmhip or the compiler does not know must not keep the card beside it from being used.
NEEDED := $(or $(filter $(shell $(FIND_HIP) cards),$(AMD_GPUS)),$(AMD_GPUS),gfx1100)
WANTED := $(filter-out $(NEEDED),$(filter $(DESCRIBED),$(AMD_GPUS)))
endif
ifneq ($(call undescribed,$(NEEDED)),)
$(error llmhip has no kernels for $(call undescribed,$(NEEDED)), and another target's would give wrong numbers. \
    AMDGPU_TARGETS takes all, or any of: $(DESCRIBED). For the CPU, run: make train_gpt2. \
    To add a target, see llmc/machine/targets.h)
endif
$(shell mkdir -p $(BUILD) && : > $(BUILD)/hip_probe.log)
HIP := $(call find_hip,compiler '$(NEEDED)' '$(WANTED)')
TARGETS := $(call targets_in,$(HIP))
ifneq ($(HIP),)
$(if $(filter-out $(TARGETS),$(WANTED)),$(info Leaving out $(filter-out $(TARGETS),$(WANTED)), which no compiler here knows.))
$(if $(AMDGPU_TARGETS),,$(foreach target,$(call undescribed,$(AMD_GPUS)),$(info Leaving out $(target), which llmhip has no kernels for.)))
else ifneq ($(call find_hip,headerless),)
$(error ROCM_PATH=$(ROCM_PATH) has HIP's library but not its headers, and another version's may not fit it. \
    Unset ROCM_PATH, or set it to an installation that has include/hip/hip_runtime_api.h)
else ifneq ($(AMD_GPUS)$(AMDGPU_TARGETS)$(HIPCC),)
$(error No HIP compiler can build for $(or $(NEEDED),all); $(BUILD)/hip_probe.log has what was tried. To get one, $(HIP_INSTALL))
else ifneq ($(REQUIRE_HIP),)
$(error No HIP compiler was found; $(BUILD)/hip_probe.log has what was tried. For an AMD GPU, $(HIP_INSTALL))
else ifneq ($(filter %amd,$(GOALS)),)
$(info No $(if $(WSL),,AMD GPU and no )HIP compiler: building the CPU back end alone. For GPU code, $(HIP_INSTALL))
endif
endif

spaced = $(subst <>,\ ,$1)
COMMAND_amd = HIP_PLATFORM=amd $(call spaced,$(word 1,$(HIP)) $(HIP_LANGUAGE) $(word 5,$(HIP))) $(filter --no-%,$(HIP)) \
    -fPIC -fno-exceptions $(TARGETS:%=--offload-arch=%) -DLLMHIP_TARGETS=$(subst $() ,$(comma),$(TARGETS)) $(WARNINGS) $(HIPFLAGS)
COMMAND_hip_libraries = $(if $(HIP),$(call spaced,-L$(word 3,$(HIP)) $(patsubst %,-Xlinker %,$(filter -rpath=%,$(HIP))) $(filter -l:%,$(HIP))))

$(BUILD)/amd/%.o: llmc/gpu/%.hip $(BUILD)/amd.command
	$(call compile,$(COMMAND_amd))
$(BUILD)/amd/absent.o: llmc/gpu/absent.c $(BUILD)/host.command
	$(call compile,$(COMMAND_host) -DNO_HIP_COMPILER)
$(BUILD)/train_gpt2amd: $(TRAINER)
$(BUILD)/op_server_amd: $(OP_SERVER)
$(BUILD)/train_gpt2amd $(BUILD)/op_server_amd: $(BUILD)/amd.command $(BUILD)/hip_libraries.command \
    $(if $(HIP),$(KERNELS:llmc/gpu/%.hip=$(BUILD)/amd/%.o),$(BUILD)/amd/absent.o)
	$(call link,$(CC),$(COMMAND_hip_libraries))

# ---- NVIDIA

# For a card before sm_80 this builds sm_80, and the trainer says why it cannot run.
CUDA_ARCH ?= $(or $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
    sed -n '1s/^\([89]\|[1-9][0-9]\)\.\([0-9]\)$$/\1\2/p'),80)
COMMAND_cu = $(NVCC) -x cu -std=c++17 --expt-relaxed-constexpr -O3 -arch=sm_$(CUDA_ARCH) $(WARNINGS:%=-Xcompiler=%) \
    -DLLMHIP_TARGETS=sm_$(CUDA_ARCH) $(if $(CI),-Werror all-warnings) $(NVCCFLAGS)

$(BUILD)/cu/%.o: llmc/gpu/%.hip $(BUILD)/cu.command
	$(call compile,$(COMMAND_cu))
$(BUILD)/train_gpt2cu: $(TRAINER)
$(BUILD)/op_server_cu: $(OP_SERVER)
$(BUILD)/train_gpt2cu $(BUILD)/op_server_cu: $(KERNELS:llmc/gpu/%.hip=$(BUILD)/cu/%.o)
	$(Q)echo "  link    $@" && $(NVCC) -arch=sm_$(CUDA_ARCH) $^ $(HOST_LIBRARIES) -lpthread -o $@

clean:
	rm -rf $(BUILD) $(TRAINERS)

-include dev/dev.mk
-include $(shell find $(BUILD)/host $(BUILD)/amd $(BUILD)/cu $(BUILD)/emu -name '*.d' 2>/dev/null)
