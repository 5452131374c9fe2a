#!/bin/sh
# Finds a compiler that can build HIP code, by building some. For the Makefile.
#   find_hip.sh gpus              prints the targets of this machine's AMD GPUs
#   find_hip.sh discrete          the same, without integrated ones
#   find_hip.sh compiler TARGET…  prints "COMPILER HEADER_ROOT LIBRARY_FOLDER [HEADER_FLAG]", or nothing
# HIPCC and ROCM_PATH, if set, are the only compiler and the only installation tried. Each attempt is added
# to the file PROBE_LOG. /sys, /opt and /usr are read under LLMHIP_SYSROOT.
set -u
sysroot=${LLMHIP_SYSROOT:-}

gpus() {
    cat "$sysroot"/sys/class/kfd/kfd/topology/nodes/*/properties 2>/dev/null |
        awk '$1 == "gfx_target_version" && $2 { printf "gfx%d%x%x\n", $2 / 10000, $2 / 100 % 100, $2 % 100 }' |
        sort -u
}

discrete() {
    gpus | grep -Evx 'gfx(90[29c]|1013|103[356]|1103|115.)'
}

installations() { # the likeliest first
    if [ -n "${ROCM_PATH:-}" ]; then
        echo "$ROCM_PATH"
        return
    fi
    for root in "$sysroot/opt/rocm" $(printf '%s\n' "$sysroot"/opt/rocm/core-* "$sysroot"/opt/rocm-* | sort -rV); do
        [ -d "$root" ] && echo "$root"
    done
    echo "$sysroot/usr"
}

compilers() { # of the installation at $1
    if [ -n "${HIPCC:-}" ]; then
        echo "$HIPCC"
        return
    fi
    echo "$1/llvm/bin/clang++" "$1/lib/llvm/bin/clang++" "$1/bin/amdclang++"
    for version in $(seq 30 -1 17); do echo "clang++-$version"; done
    echo clang++ "$1/bin/hipcc"
}

library_folder() { # of the installation at $1
    for folder in "$1/lib" "$1/lib64" "$1/lib/$(uname -m)-linux-gnu"; do
        [ -e "$folder/libamdhip64.so" ] && echo "$folder" && return
    done
}

# An installation's headers must come before a distribution's, but /usr/include before the compiler's own
# would break C++'s #include_next.
header_flag() { # of the installation at $1
    [ "$1/include" -ef /usr/include ] || echo "-isystem$1/include"
}

compiler() {
    scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
    # What a toolchain most often lacks: HIP's headers, C++'s, or a builtin that came with LLVM 17.
    cat >"$scratch/probe.hip" <<'PROBE'
#include <hip/hip_runtime_api.h>
#include <type_traits>
__attribute__((global)) void probe(float *x) { *x = __builtin_amdgcn_exp2f(*x); }
PROBE
    for root in $(installations); do
        libraries=$(library_folder "$root")
        [ -n "$libraries" ] || { echo "$root has no lib/libamdhip64.so" >>"$PROBE_LOG" && continue; }
        for candidate in $(compilers "$root"); do
            command -v "$candidate" >/dev/null || continue
            echo "trying $candidate with $root for $*" >>"$PROBE_LOG"
            # shellcheck disable=SC2086,SC2046 # these hold several flags, or none
            if HIP_PLATFORM=amd "$candidate" $HIP_LANGUAGE $(header_flag "$root") $(printf ' --offload-arch=%s' "$@") \
                -c "$scratch/probe.hip" -o "$scratch/probe.o" >>"$PROBE_LOG" 2>&1; then
                echo "$candidate" "$root" "$libraries" "$(header_flag "$root")"
                return
            fi
        done
    done
}

"$@"
