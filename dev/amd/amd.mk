# Checks on the AMD binary itself, with no card: see docs/machine-code.md.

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

# ---- The audit and the machine-code runner. They share a build for every target, apart from the usual one.

.PHONY: audit machine-code
ALL := $(BUILD)/all
MAKE_ALL = +@$(MAKE) --no-print-directory BUILD=$(ALL) AMDGPU_TARGETS=all

audit: $(VENV)/installed
	$(MAKE_ALL) $(ALL)/train_gpt2amd
	$(VENV)/bin/python -m dev.amd.audit $(ALL)/train_gpt2amd --trainer-for $(ALL_TARGETS)

$(BUILD)/machine_code/dispatch.so: $(wildcard dev/amd/machine_code/*.[ch])
	@mkdir -p $(@D) && echo "  link    $@"
	$(Q)$(CC) -std=gnu11 -O2 $(WARNINGS) -shared -fPIC $(filter %.c,$^) -o $@

machine-code: $(VENV)/installed
	$(if $(TINYGRAD),,$(error Set TINYGRAD to a checkout of tinygrad: see docs/machine-code.md))
	$(MAKE_ALL) $(addprefix $(ALL)/,train_gpt2amd op_server_amd stand_in/libamdhip64.so machine_code/dispatch.so)
	$(VENV)/bin/python -m dev.amd.machine_code $(ALL) --tinygrad $(TINYGRAD) $(MACHINE_CODE_FLAGS)
