# Checks on the AMD binary itself, with no card: see docs/contributing/machine-code.md.

# ---- The stand-in for libamdhip64. It takes its soname and symbol versions from the real one.

STAND_IN := $(BUILD)/stand_in/libamdhip64.so
.PHONY: stand-in-amd

ifneq ($(HIP),)
REAL_RUNTIME := $(word 3,$(HIP))/libamdhip64.so
$(STAND_IN): $(wildcard dev/amd/stand_in/*.[ch]) $(REAL_RUNTIME)
	@mkdir -p $(@D) && echo "  link    $@"
	$(Q)objdump -T $(REAL_RUNTIME) | awk 'NF > 1 && $$(NF - 1) ~ /^hip_/ && $$NF !~ /^hip_/ { names[$$(NF - 1)] = \
	    names[$$(NF - 1)] $$NF ";" } END { for (v in names) print v, "{", names[v], "};" }' > $@.versions
	$(Q)soname=$$(objdump -p $(REAL_RUNTIME) | awk '$$1 == "SONAME" { print $$2 }') && \
	    $(CC) -std=gnu11 -D_GNU_SOURCE -D__HIP_PLATFORM_AMD__ -idirafter $(word 2,$(HIP))/include -O2 -g $(WARNINGS) \
	    -shared -fPIC -Wl,-Bsymbolic,-soname,$$soname,--version-script,$@.versions $(filter %.c,$^) -o $@ && \
	    ln -sf $(@F) $(@D)/$$soname
stand-in-amd: $(STAND_IN)
	@:
else
# Only goals that end in "amd" look for the HIP headers.
$(STAND_IN): FORCE
	@$(MAKE) --no-print-directory stand-in-amd
stand-in-amd:
	$(error The stand-in needs the HIP headers: $(HIP_INSTALL))
endif

# ---- The audit, with the usual compiler and with SECOND_HIPCC, a later one. Each has a folder in $(BUILD)/audit.

# CI has time to compile every kernel only for these. Their other targets get the SAMPLE. AMDGPU_TARGETS overrides.
WHOLE_second := gfx950 gfx1030 gfx1102 gfx1201
WHOLE_first := gfx906 gfx908 gfx942 gfx1100 gfx1201 $(if $(SECOND_HIPCC),,$(WHOLE_second))
SAMPLE := attention_forward

.PHONY: audit audit-first audit-second audit-amd
audit: audit-first $(if $(SECOND_HIPCC),audit-second)
audit-first audit-second: audit-%: $(VENV)/installed
	+@$(MAKE) --no-print-directory audit-amd BUILD=$(BUILD)/audit/$* $(if $(filter second,$*),HIPCC=$(call quoted,$(SECOND_HIPCC))) \
	    AMDGPU_TARGETS=$(call quoted,$(or $(AMDGPU_TARGETS),all)) $(if $(AMDGPU_TARGETS),,PASS=$*)

ifeq ($(GOALS),audit-amd)
WHOLE := $(if $(PASS),$(filter $(WHOLE_$(PASS)),$(TARGETS)),$(TARGETS))
SAMPLED := $(if $(and $(SECOND_HIPCC),$(filter first,$(PASS))),,$(filter-out $(WHOLE_first) $(WHOLE),$(TARGETS)))
COMMAND_audit = $(filter-out --offload-arch=% -DLLMHIP_TARGETS=%,$(COMMAND_amd)) --cuda-device-only --no-gpu-bundle-output
# With those flags clang lists no dependencies.
DEVICE_HEADERS := $(wildcard llmc/ops.h $(patsubst %,llmc/%/*.h,gpu gpu/arch machine base))
DEVICE_FILES := $(filter-out backend,$(KERNELS:llmc/gpu/%.hip=%)) # which has no kernel

# The target, its folder, its files of kernels, and the audit's flags. The compiler's own objdump knows the target.
define audited
audit-amd: $(BUILD)/$2/report.txt
$(BUILD)/$2/%.o: llmc/gpu/%.hip $(DEVICE_HEADERS) $(BUILD)/audit.command
	$(Q)mkdir -p $$(@D) && echo "  compile $$@" && $$(COMMAND_audit) $$(FLAGS_$$*) --offload-arch=$1 -c $$< -o $$@
$(BUILD)/$2/report.txt: $(3:%=$(BUILD)/$2/%.o) FORCE
	$(Q)PATH="$$$$PATH:$$$$(dirname "$$$$(command -v $(call spaced,$(word 1,$(HIP))))")" \
	    $(VENV)/bin/python -m dev.amd.audit $$(filter %.o,$$^) $4 > $$@; status=$$$$?; echo "$$@: $$$$(tail -n 1 $$@)"; exit $$$$status
.PRECIOUS: $(BUILD)/$2/report.txt
endef
$(foreach target,$(WHOLE),$(eval $(call audited,$(target),$(subst :,_,$(target)),$(DEVICE_FILES),--trainer-for $(target))))
$(foreach target,$(SAMPLED),$(eval $(call audited,$(target),$(target),$(SAMPLE))))
endif

# ---- The machine-code runner. It has its own build, for the targets that tinygrad plays. With a later
# compiler in HIPCC, AMDGPU_TARGETS may name gfx950. That needs its own bundler, and has not been run through make.

.PHONY: machine-code
RUNNER := $(BUILD)/runner
RUNNER_TARGETS := $(or $(AMDGPU_TARGETS),gfx942 gfx1100 gfx1201)

$(BUILD)/machine_code/dispatch.so: $(wildcard dev/amd/machine_code/*.[ch])
	@mkdir -p $(@D) && echo "  link    $@"
	$(Q)$(CC) -std=gnu11 -O2 $(WARNINGS) -shared -fPIC $(filter %.c,$^) -o $@

machine-code: $(VENV)/installed
	$(if $(TINYGRAD),,$(error Set TINYGRAD to a checkout of tinygrad: see docs/contributing/machine-code.md))
	+@$(MAKE) --no-print-directory BUILD=$(RUNNER) AMDGPU_TARGETS='$(RUNNER_TARGETS)' \
	    $(addprefix $(RUNNER)/,train_gpt2amd op_server_amd stand_in/libamdhip64.so machine_code/dispatch.so)
	$(VENV)/bin/python -m dev.amd.machine_code $(RUNNER) --tinygrad $(TINYGRAD) --targets $(RUNNER_TARGETS) $(MACHINE_CODE_FLAGS)
