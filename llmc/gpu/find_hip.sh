#!/bin/sh
# Finds a compiler that can build HIP code, by building some. For the Makefile.
#   find_hip.sh gpus              prints the targets of this machine's AMD GPUs
#   find_hip.sh compiler TARGET…  prints "COMPILER HEADER_ROOT LIBRARY_FOLDER", or nothing
# HIPCC and ROCM_PATH, if set, are the only compiler and the only installation tried.
set -u

gpus() {
    cat "${LLMHIP_SYSROOT:-}"/sys/class/kfd/kfd/topology/nodes/*/properties 2>/dev/null |
        awk '$1 == "gfx_target_version" && $2 { printf "gfx%d%x%x\n", $2 / 10000, $2 / 100 % 100, $2 % 100 }' |
        sort -u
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

compiler() {
    scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
    printf '#include <hip/hip_runtime_api.h>\n__attribute__((global)) void probe(int *x) { *x = 1; }\n' \
        >"$scratch/probe.hip"
    for root in ${ROCM_PATH:-/opt/rocm $(ls -dr /opt/rocm-* /opt/rocm/core-* 2>/dev/null) /usr}; do
        libraries=$(library_folder "$root")
        [ -n "$libraries" ] || continue
        for candidate in $(compilers "$root"); do
            command -v "$candidate" >/dev/null || continue
            # shellcheck disable=SC2086,SC2046 # both hold several flags
            if HIP_PLATFORM=amd "$candidate" $HIP_LANGUAGE -idirafter "$root/include" \
                $(printf ' --offload-arch=%s' "$@") -c "$scratch/probe.hip" -o "$scratch/probe.o" 2>>"$PROBE_LOG"; then
                echo "$candidate" "$root" "$libraries"
                return
            fi
        done
    done
}

"$@"
