"""One log for each rule, composed around the real error text."""

import io
import re
import string
import textwrap

import pytest

from llmhip._diagnose.explain import explain
from llmhip._diagnose.explain.diagnosis import Knowledge
from llmhip._diagnose.explain.phrases import keywords, pattern
from llmhip._diagnose.explain.rulebook import clues, rules

NO_CODE = "RuntimeError: HIP error: invalid device function"
FAULT = "Memory access fault by GPU node-1 (Agent handle: 0x10) on address 0x7f00. Reason: Page not present"
NO_GPU = "RuntimeError: No HIP GPUs are available"
NO_LIBRARY = "cannot open shared object file: No such file or directory"
NO_TENSILE = "rocBLAS error: Cannot read /opt/rocm/lib/rocblas/library/TensileLibrary.dat: Illegal seek"
REFUSED = "HIP error: the operation cannot be performed in the present state"
IOMMU = 'NCCL WARN Missing "iommu=pt" from kernel command line which can lead to system instablity or hang!'
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE)"


def oom(request="1.00 GiB", total="24.00 GiB", free="100.00 MiB", used="23.00 GiB", idle="90.00 MiB"):
    return (
        f"torch.OutOfMemoryError: HIP out of memory. Tried to allocate {request}. GPU 0 has a total capacity "
        f"of {total} of which {free} is free. Of the allocated memory {used} is allocated by PyTorch, and "
        f"{idle} is reserved by PyTorch but unallocated."
    )


LOGS = {
    # access.toml
    "kfd-permission": "Unable to open /dev/kfd read-write: Permission denied",
    "container-group": "$ podman run img rocminfo\nUnable to open /dev/kfd read-write: Permission denied",
    "device-not-passed": "error: The host has an AMD GPU, but it was not passed into this container or job.",
    "host-without-device": "docker: error gathering device information while adding custom device "
    '"/dev/kfd": no such file',
    "driver-not-loaded": "ROCk module is NOT loaded, possibly no GPU devices",
    "secure-boot": "modprobe: ERROR: could not insert 'amdgpu': Key was rejected by service",
    "dkms-build": "Error! Bad return status for module build on kernel: 6.17.0-5-generic (x86_64)",
    "dkms-source": "DKMS make.log for amdgpu\namd/amdgpu/amdgpu_drv.c:30:10: "
    "error: 'struct drm_driver' has no member named 'date'",
    "stale-dkms": "Error! Could not locate dkms.conf file.",
    "firmware-missing": "amdgpu: Direct firmware load for amdgpu/gc_12_0_1_me.bin failed with error -2",
    "driver-probe": "amdgpu: probe of 0000:0b:00.0 failed with error -12",
    "kfd-rejects-atomics": "kfd kfd: amdgpu: skipped device 1002:67df, PCI rejects atomics 730<0",
    "kfd-unsupported": "error: amdgpu drives this AMD GPU, but has left it out of compute (KFD), as it does",
    "kfd-without-gpu": "Unable to open /dev/kfd read-write: Cannot allocate memory\nhsa api call "
    "failure at: rocminfo.cc:1142",
    "unknown-chip": "Warning: Agent creation failed.\nThe GPU node has an unrecognized id.",
    "driver-too-old": "HSA Error: Incompatible kernel and userspace, Vega 20 disabled. Upgrade amdgpu.",
    "no-gpu": NO_GPU,
    "hsa-init": "hsa api call failure at: rocminfo.cc:1250\nCall returned HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    "cpu-fallback": 'level=INFO source=gpu.go:350 msg="no compatible GPUs were discovered"',
    "cpu-build": "warning: not compiled with GPU offload support, --gpu-layers option will be ignored",
    "gpu-discovery-crash": 'level=INFO msg="failure during GPU discovery" error="runner crashed"',
    "old-amd-driver": 'msg="failure during GPU discovery" error="failed to finish discovery before timeout"',
    "wsl-runtime": f"Linux 6.6.36-microsoft-standard-WSL2\n{NO_GPU}",
    "wsl-driver": "rocminfo: ./sources/wsl/libhsakmt/src/proxy.cpp:111: Assertion `ret == 0' failed.",
    "monitoring-library": "status #8: RSMI_STATUS_INIT_ERROR",
    "vllm-platform": "RuntimeError: Failed to infer device type",
    "wsl-no-gpu": "error: This is WSL2, where GPUs are behind /dev/dxg, and HIP 6.2 finds none there",
    "stacked-filters": f"$ ROCR_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=1 python train.py\n{NO_GPU}",
    "hidden-gpus": 'error: HIP_VISIBLE_DEVICES="" hides every GPU. Unset it',
    "filter-conflict": "RuntimeError: Please use HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES",
    "device-ordinal": "RuntimeError: HIP error: invalid device ordinal",
    "ray-filter": "RayWorkerWrapper failed\nRuntimeError: HIP error: invalid device ordinal",
    "nvidia-driver": "CUDA error: CUDA driver version is insufficient for CUDA runtime version",
    "cuda-build-on-amd": "torch 2.8.0+rocm6.4\nCUDA driver version is insufficient for CUDA runtime version",
    "wrong-vendor-binary": "error: This machine's GPU is NVIDIA's, and this binary is for AMD.",
    "nvidia-container": 'Error response from daemon: could not select device driver "" with capabilities',
    # building.toml
    "cxx-headers": "__clang_hip_runtime_wrapper.h:50:10: fatal error: 'cmath' file not found",
    "host-headers-too-new": "a.h:92:17: error: __device__ function 'isless' cannot overload __host__ "
    "__device__ function 'isless'",
    "device-libraries": "clang: error: cannot find ROCm device library; provide its path via '--rocm-path'",
    "bitcode-mismatch": "lld: error: Unknown attribute kind (91) (Producer: 'LLVM19.0.0' Reader: 'LLVM "
    "17.0.6')",
    "rocm-not-found": "a.cpp:1:10: fatal error: 'hip/hip_runtime.h' file not found",
    "needs-cuda-toolkit": "OSError: CUDA_HOME environment variable is not set.",
    "build-isolation": "/opt/rocm\nnvcc was not found\ntorch 2.6.0+cu124\nsubprocess-exited-with-error",
    "torch-hidden-from-build": "subprocess-exited-with-error\nModuleNotFoundError: No module named 'torch'\n",
    "unknown-target": "clang: error: invalid target ID 'gfx1201'; format is a processor name",
    "target-not-detected": "CMake Error: Failed to find a default HIP architecture.",
    "missing-instruction": "error: '__builtin_amdgcn_mfma_f32_4x4x1f32' needs target feature mai-insts",
    "old-cuda-target": 'train.cu(9): error: identifier "__halves2bfloat162" is undefined',
    "warp-mask": "error: static assertion failed: The mask must be a 64-bit\n      integer.",
    "warp-size-constant": "a.hip:3:1: error: constexpr variable 'k' must be initialized by a constant "
    "expression\n    3 | constexpr int k = warpSize;",
    "api-version": "gemm.cu:9:5: error: unknown type name 'hipblasDatatype_t'",
    "shadowed-headers": "/opt/rocm/bin/hipcc a.cu\n/usr/include/hip/hip_bf16.h:9:1: error: redefinition",
    "broken-hip-compiler": "-- The HIP compiler identification is unknown",
    "position-independent": "ld.lld: error: relocation R_X86_64_32 cannot be used; recompile with -fPIC",
    "host-compiler": "c++: error: unrecognized command-line option \u2018--offload-arch=gfx1100\u2019",
    "not-compiled-as-hip": "t.c:14:10: error: use of undeclared identifier 'threadIdx'",
    "hipcc-as-compiler": "CMake Error: CMAKE_HIP_COMPILER is set to the hipcc wrapper: /opt/rocm/bin/hipcc",
    "platform-macro": 'hip_runtime.h:66:2: error: #error ("Must define exactly one of '
    '__HIP_PLATFORM_AMD__ or __HIP_PLATFORM_NVIDIA__");',
    "triton-toolchain": "/tmp/x/main.c:5:10: fatal error: Python.h: No such file or directory",
    "header-clash": "/opt/rocm/include/hip/hip_fp8.h:3:4: error: redefinition of 'Cond_t'",
    "compiler-crash": "clang: error: clang frontend command failed with exit code 70",
    # code.toml
    "unsafe-override": f"Device 0: AMD Radeon RX 5700 XT, gfx1030 (0x1030)\n{FAULT}",
    "rarely-shipped": "Device 0: AMD Radeon RX 6700 XT\nDevice 1: AMD Radeon "
    "Graphics, gfx1036\nHIP error: invalid device function",
    "integrated-gpu": f"Device 0: AMD Radeon RX 7900 XTX\n{NO_TENSILE} for GPU arch : gfx1036",
    "mixed-gpus": "Device 0: AMD Instinct MI210, gfx90a\nDevice 1: AMD Radeon RX "
    "6400, gfx1034\nROCm error: invalid device function",
    "dropped-gpu": f"Device: cuda:0 Radeon RX 580 Series\n{NO_CODE}",
    "no-code": NO_CODE,
    "no-code-nvidia": "NVIDIA GeForce RTX 5090\nCUDA error: no kernel image is available for execution",
    "wrong-build-target": f"cmake -DGPU_TARGETS=gfx1030\nDevice 0: Radeon Graphics, gfx1100\n{NO_CODE}",
    "no-code-for-one-gpu": f"ggml_cuda_init: found 2 ROCm devices:\n{NO_CODE}",
    "extension-without-code": "Error invalid device function at line 224 in file /src/csrc/ops.hip",
    "no-code-despite-wheel": "AMD Radeon RX 7900 XTX\ntorch.AcceleratorError: HIP error: "
    "invalid device function",
    "blas-target": f"{NO_TENSILE} for GPU arch : gfx1031",
    "blas-files-missing": "rocBLAS error: Cannot read /a/library/TensileLibrary.dat: No "
    "such file or directory for GPU arch : gfx1030\nfilesystem "
    "error: directory iterator cannot open directory",
    "target-rejected": 'msg="amdgpu is not supported" gpu=0 gpu_type=gfx1031',
    "tensorflow-target-typo": "Ignoring visible gpu device. The versions are gfx1030gfx1100, gfx900",
    "invalid-image": "RuntimeError: HIP error: shared object initialization failed",
    "debug-build-image": "cmake -DCMAKE_BUILD_TYPE=Debug\nROCm error: device kernel image is invalid",
    "invalid-isa": "Queue aborting with error : HSA_STATUS_ERROR_INVALID_ISA",
    "bad-override": "HSA_OVERRIDE_GFX_VERSION gfx1030 is invalid",
    "launch-refused": REFUSED,
    "no-pcie-atomics": f"rocvirtual.cpp: Pcie atomics not enabled, hostcall not supported\n{REFUSED}",
    "hipblaslt-target": 'rocblaslt error: Could not load "TensileLibrary_lazy_gfx1030.dat"',
    "hipblaslt-failure": "HIPBLAS_STATUS_INVALID_VALUE when calling `hipblasLtMatmulAlgoGetHeuristic(",
    "zluda-libraries": "Device: AMD Radeon RX 6800 [ZLUDA]\nCUDA error: CUBLAS_STATUS_NOT_SUPPORTED",
    "cudnn-failure": "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "fft-failure": "RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR",
    "cuda-only-feature": "RuntimeError: Running CUDA fuser is only supported on CUDA builds.",
    "blas-failure": "ROCm error: CUBLAS_STATUS_INTERNAL_ERROR",
    "triton-target": "kernel.py:30:0: error: unsupported target: 'gfx906'",
    "triton-wrong-target": "RuntimeError: Triton Error [HIP]:  Code: 209",
    "triton-for-nvidia": "ptxas fatal   : Value 'sm_110' is not defined for option 'gpu-name'",
    "triton-version": "ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'",
    "aiter-kernel": "Segmentation fault\n  File /opt/aiter/jit/core.py, line 9 in wrapper",
    "aiter-build": "[aiter] failed jit build [module_aiter_core]",
    "shared-memory-limit": "out of resource: shared memory, Required: 81920, Hardware limit: 65536.",
    "flash-attention-target": "ModuleNotFoundError: No module named 'flash_attn_2_cuda'",
    "attention-unavailable": "RuntimeError: No available kernel. Aborting execution.",
    "attention-shape": "ggml/src/ggml-cuda/fattn.cu:66: fatal error",
    "attention-kernel": f"in scaled_dot_product_attention\n{NO_CODE}",
    "number-format": "ValueError: type fp8e4nv not supported in this architecture.",
    "bf16-instruction": "LLVM ERROR: Cannot select: intrinsic %llvm.amdgcn.fdot2.bf16.bf16",
    "miopen-compile": "MIOpen(HIP): Error [BuildHip] HIPRTC status = HIPRTC_ERROR_COMPILATION (6)",
    "miopen-database": "MIOpen Error: Internal error while accessing SQLite database: locking protocol",
    "miopen-stale-database": "MIOpen Error: Internal error while accessing SQLite "
    "database: no such column: mode",
    "miopen-timing": "MIOpen: Error [EvaluateInvokers] Invalid elapsed time detected in EvaluateInvokers",
    "miopen-models": "MIOpen Error: tensor_shape_variable needs to be an array",
    "miopen-failure": "RuntimeError: miopenStatusUnknownError",
    "wrong-numbers": "error: Radeon RX 7900 XTX disagrees with the CPU, so training on it would go wrong.",
    # collectives.toml
    "ipc-handle": "NCCL WARN hipIpcGetMemHandle failed : invalid argument",
    "peer-access": "NCCL WARN Cuda failure 'peer access is not supported between these two devices'",
    "iommu-fault": "amdgpu 0000:0b:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0010]",
    "scratch-reclaim": "NCCL WARN HSA_NO_SCRATCH_RECLAIM=1 must be set to avoid a slow RCCL",
    "duplicate-gpu": "ncclInvalidUsage\nDuplicate GPU detected : rank 0 and rank 1 both on CUDA device 3000",
    "launcher-needed": "ValueError: Error initializing torch.distributed using "
    "env:// rendezvous: environment variable RANK expected, but "
    "not set",
    "ranks-diverged": "RuntimeError: Detected mismatch between collectives on ranks.",
    "ranks-differ": "error: rank 1: the ranks do not all have the same job.",
    "port-in-use": "The server socket has failed to listen (errno: 98 - Address already in use).",
    "network-interface": "NCCL WARN Bootstrap : no socket interface found",
    "infiniband": "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
    "topology": "NCCL WARN Attribute arch of node cpu not found",
    "collective-timeout": TIMEOUT,
    "rank-absent": "error: rank 0: gave up after 600 s of waiting for rank 1 at 10.0.0.5:29500.",
    "collective-failed": "RuntimeError: NCCL error: unhandled system error",
    "iommu-hang": f"{IOMMU}\n{TIMEOUT}",
    "iommu-mode": IOMMU,
    "fine-grained-pcie": 'NCCL WARN Missing "HSA_FORCE_FINE_GRAIN_PCIE=1" from environment',
    "peer-gone": "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer",
    # general.toml
    "library-missing": f"INTERNAL: Failed to open /env/plugin.so: libdw.so.1: {NO_LIBRARY}",
    "torch-library": f"ImportError: libc10.so: {NO_LIBRARY}",
    "wsl-runtime-on-linux": "Failed to load libamdhip64.so: libdxcore.so: cannot open shared object file",
    "dll-missing": "FileNotFoundError: Could not find module 'C:/app/llama.dll' (or one of its dependencies)",
    "link-library-missing": "/usr/bin/ld: cannot find -laio: No such file or directory",
    "link-symbol-missing": "ld.lld: error: undefined symbol: scale_rows(float*)",
    "link-duplicate": "ld.lld: error: duplicate symbol: __float2bfloat16(float)",
    "link-gpu-symbol": "a.cpp:(.text+0x1b): undefined reference to `hipMalloc'",
    "device-library-symbol": "lld: error: undefined hidden symbol: __ocml_div_rtz_f32",
    "link-cxx-symbol": "ld: a.o: undefined reference to symbol "
    "'_ZNSt10filesystem6statusERKNS_7__cxx114pathE'",
    "symbol-missing": "ImportError: /env/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent",
    "cuda-symbol": "ImportError: /env/libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1",
    "header-missing": "a.cpp:9:10: fatal error: 'numa.h' file not found",
    "rocm-header": "a.cpp:9:10: fatal error: hipblas.h: No such file or directory",
    "cuda-header": "a.hip:9:10: fatal error: 'cub/cub.cuh' file not found",
    "cmake-package-missing": "CMake Error at Find.cmake:230 (message):\n  Could NOT find CURL (missing: X)",
    "cmake-package-broken": 'CMake Error:\n  Imported target "hip::device" includes non-existent path',
    "torch-api": "a.hip:4:2: error: no viable conversion from 'const DeprecatedTypeProperties'",
    "flag-rejected": "clang++: error: unknown argument: '--use_fast_math'",
    "warnings-as-errors": "a.hip:3:1: error: ignoring return value of function [-Werror,-Wunused-result]",
    "host-function-on-gpu": "a.hip:3:1: error: reference to __host__ function 'f' in __global__ function",
    "host-compiler-version": "host_config.h:139:2: error: #error -- unsupported GNU version!",
    "language-standard": "ATen.h:4:2: error: C++17 or later compatible compiler is required to use ATen.",
    "cuda-only-source": "/opt/rocm/bin/hipcc a.hip\na.hip:4:2: error: unknown type name 'nv_bfloat16'",
    "tool-missing": "bash: cmake: command not found",
    "compiler-missing": "CMake Error at CMakeLists.txt:2 (project):\n  No CMAKE_CXX_COMPILER could be found.",
    "module-missing": "ModuleNotFoundError: No module named 'yaml'",
    "cuda-only-module": "ModuleNotFoundError: No module named 'flashinfer.sampling'",
    "extension-not-built": "ModuleNotFoundError: No module named 'selective_scan_cuda'",
    "assumes-cuda": "torch.version.cuda.split('.')\nAttributeError: 'NoneType' object has no attribute",
    "operator-not-built": "RuntimeError: Not compiled with GPU support",
    "feature-not-built": "RuntimeError: Calling torch.linalg.cholesky on a CUDA tensor "
    "requires compiling PyTorch with MAGMA.",
    "package-api": "AttributeError: module 'torch.library' has no attribute 'custom_op'",
    "python-interface": "TypeError: forward() got an unexpected keyword argument 'scale'",
    "numpy-version": "RuntimeError: Numpy is not available",
    "version-mismatch": "AssertionError: ROCm 7.1 is detected but the library is built for 7.0",
    "version-required": "RuntimeError: this kernel requires ROCm >= 6.3",
    "gpu-unsupported": 'KeyError: "Unknown GPU architecture: gfx1101."',
    "file-permission": "PermissionError: [Errno 13] Permission denied: '/.triton'",
    "disk-full": "OSError: [Errno 28] No space left on device",
    "triton-compile": "error: failed to legalize operation 'tt.load' that was explicitly marked illegal",
    "source-mismatch": "a.cu:4:2: error: no member named 'type' in 'Tile'",
    "compile-error": "a.cu:4:2: error: expected expression\nninja: build stopped: subcommand failed.",
    "allocation-failed": "RuntimeError: failed to allocate a workspace",
    "file-missing": "FileNotFoundError: [Errno 2] No such file or directory: 'a.json'",
    "feature-unsupported": "NotImplementedError: sliding windows are not supported",
    "unrecognised": "KeyError: 'labels'\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError",
    # inputs.toml
    "llmc-file-missing": "Error: Failed to open file 'gpt2_124M_bf16.bin' at train_gpt2.cu:453",
    "llmc-file-format": "Bad magic model file",
    "llmc-batch": "Assertion `total_batch_size % tokens_per_fwdbwd == 0' failed.",
    "model-unknown": "llama_model_load: error loading model: unknown model architecture: 'new'",
    "context-beyond-model": "ValueError: User-specified max_model_len (9000) is greater "
    "than the derived max_model_len (8192)",
    "model-file-damaged": "safetensors_rust.SafetensorError: Error while deserializing header: "
    "HeaderTooLarge",
    "checkpoint-damaged": "error: run/state_00000100_00000.bin: is damaged: its checksum is wrong.",
    "weights-mismatch": "KeyError: 'layers.0.mlp.down_proj.qweight'",
    "tensor-device": "RuntimeError: Expected all tensors to be on the same device",
    "tensor-type": "RuntimeError: Input type (float) and bias type (c10::Half) should be the same",
    "tensor-shape": "RuntimeError: mat1 and mat2 shapes cannot be multiplied (1x2 and 3x4)",
    # libraries.toml
    "wrong-torch": "RuntimeError: Found no NVIDIA driver on your system.",
    "torch-without-rocm": "torch 2.7.0+cu126 on a Radeon\ntorch.cuda.is_available(): False",
    "cuda-extension": f"ImportError: libcudart.so.12: {NO_LIBRARY}",
    "rocm-extension": f"ImportError: libtorch_hip.so: {NO_LIBRARY}",
    "rocm-library-missing": f"error while loading shared libraries: libhipblas.so.2: {NO_LIBRARY}",
    "cuda-version-missing": f"torch 2.4.0+cu121\nImportError: libcudart.so.11.0: {NO_LIBRARY}",
    "dll-load": "OSError: [WinError 126] The specified module could not be found.",
    "dll-start": "OSError: [WinError 1114] A dynamic link library (DLL) initialization routine failed",
    "mixed-rocm": "ImportError: /opt/rocm/lib/libamdhip64.so.6: undefined symbol: hsa_amd_enable_logging",
    "kernel-left-out": "OSError: libbitsandbytes_rocm62.so: undefined symbol: _Z36__device_stub__kernelv",
    "extension-abi": "RuntimeError: operator torchvision::nms does not exist",
    "old-libstdcxx": "ImportError: /conda/lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found",
    "old-glibc": "/lib/libc.so.6: version `GLIBC_2.38' not found",
    "executable-stack": "ImportError: libhiprtc.so: cannot enable executable stack as shared object requires",
    "bitsandbytes": "RuntimeError: CUDA Setup failed despite GPU being available.",
    "bitsandbytes-block-size": "torch._check(blocksize in [4096, 2048, 1024, 512, 256, 128])",
    "xformers": "NotImplementedError: No operator found for `memory_efficient_attention_forward` with inputs",
    "vllm-not-built": "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'",
    "no-distributed": "AttributeError: module 'torch.distributed' has no attribute 'is_initialized'",
    "no-wheel": "ERROR: No matching distribution found for torch",
    "package-conflict": "The following packages have unmet dependencies:\n rocm-gdb : Depends: libtinfo5",
    # memory.toml
    "out-of-memory": oom(),
    "integrated-gpu-memory": "Radeon RX 7900 XT, Radeon 780M\n" + oom(total="2.00 GiB", used="1.80 GiB"),
    "tiny-gpu": oom(request="20.00 MiB", total="512.00 MiB", free="0 bytes", used="300.00 MiB"),
    "apu-memory-cap": "Radeon 8060S\n" + oom(total="15.49 GiB", used="15.00 GiB"),
    "attention-memory": "in scaled_dot_product_attention\n" + oom(request="18.00 GiB"),
    "oversized-allocation": oom(request="96.00 GiB"),
    "memory-held-elsewhere": oom(used="3.00 GiB"),
    "memory-fragmented": oom(used="17.00 GiB", idle="6.00 GiB"),
    "apu-memory": "Radeon 780M\n" + oom(total="8.00 GiB", used="7.50 GiB"),
    "allocation-refused": oom(free="15.00 GiB", used="8.00 GiB"),
    "context-too-long": "llama_kv_cache_init: failed to allocate buffer for kv cache",
    "model-too-large": "ggml_backend_cuda: allocating 9000.00 MiB on device 0: cudaMalloc failed",
    "nothing-fits": "error: nothing fits: this run needs at least 900 MiB on CPU, which has 500 MiB free.",
    "no-room": "error: Radeon RX 7600 has no room for the 900 MiB that this run needs at the least",
    "kv-cache": "ValueError: No available memory for the cache blocks.",
    "vllm-memory-taken": "ValueError: Free memory on startup is less than desired GPU memory utilization",
    "queue-resources": "Queue aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    "host-memory": "Out of memory: Killed process 4242 (python)",
    "pinned-pages": "amdgpu: init_user_pages: Failed to get user pages: -1",
    "killed": "loading shards\nKilled\n",
    "dev-shm": "Bus error. It is possible that dataloader's workers are out of shared memory. Please try",
    "bus-error": "Bus error (core dumped)",
    # noise.toml
    "attention-gated": "UserWarning: Flash Efficient attention on Current AMD GPU is still experimental.",
    "extension-not-loaded": "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions.",
    "slot-without-atomics": "amdgpu 0000:0b:00.0: amdgpu: PCIE atomic ops is not supported",
    "memory-shared": "warning: other programs hold 9000 of the 16000 MiB on Radeon RX 6800.",
    "amdsmi-noise": "UserWarning: Can't initialize amdsmi - Error code: 34",
    "expandable-segments-noise": "UserWarning: expandable_segments not supported on this platform",
    "amdgpu-ids-noise": "/opt/amdgpu/share/libdrm/amdgpu.ids: No such file or directory",
    "torchvision-noise": "UserWarning: Failed to load image Python extension: 'libc10_cuda.so: cannot "
    "open shared object file",
    "miopen-noise": "MIOpen(HIP): Warning [SQLiteBase] Missing system database file: gfx1030_40.kdb",
    "hipblaslt-noise": "UserWarning: Attempting to use hipBLASLt on an unsupported architecture! "
    "Overriding blas backend to hipblas",
    "network-plugin-noise": f"NCCL INFO NET/Plugin : dlerror=librccl-net.so: {NO_LIBRARY}",
    "driver-noise": "amdgpu: SMU driver if version not matched",
    "backend-list-noise": "Found comfy_kitchen backend triton: {'available': False, "
    "'unavailable_reason': \"ImportError: No module named "
    "'triton'\", 'capabilities': []}",
    # runtime.toml
    "memory-fault": FAULT,
    "gpu-hang": "HW Exception by GPU node-1 (Agent handle: 0x10) reason :GPU Hang",
    "null-pointer": "Memory access fault by GPU node-1 (Agent handle: 0x10) on address (nil). "
    "Reason: Page not present",
    "scheduler-hang": "amdgpu: MES failed to respond to msg=REMOVE_QUEUE\namdgpu: GPU reset begin!",
    "driver-crash": "BUG: kernel NULL pointer dereference, address: "
    "0000000000000008\nRIP: 0010:kfd_open+0x1c/0x90 [amdgpu]",
    "strix-halo-firmware": f"AMD arch: gfx1151\n{FAULT}",
    "rdna4-fault": f"AMD arch: gfx1201\n{FAULT}",
    "apu-hang": "Device 0: AMD Radeon 780M\nHW Exception by GPU node-1 reason :GPU Hang",
    "driver-fault": "amdgpu: [gfxhub] page fault (src_id:0 ring:153)\namdgpu: "
    "Faulty UTCL2 client ID: CPF (0x4)",
    "peer-copy-fault": f"ggml_cuda_init: found 2 ROCm devices\n{FAULT}",
    "triton-fault": f"{FAULT}\n  File triton/runtime/jit.py, line 691 in run",
    "memory-in-use": "Memory critical error by agent node-0 on address 0x7f00. Reason: Memory in use.",
    "hardware-fault": "amdgpu 0000:0b:00.0: amdgpu: device lost from bus!",
    "device-assert": "RuntimeError: CUDA error: device-side assert triggered",
    "gpu-exception": "Queue aborting with error : HSA_STATUS_ERROR_EXCEPTION",
    "launch-shape": "RuntimeError: HIP error: invalid configuration argument",
    "graph-capture-error": "RuntimeError: HIP error: operation not permitted when stream is capturing",
    "capture-watchdog": "Process group watchdog thread terminated with exception: HIP error: operation "
    "not permitted when stream is capturing",
    "capture-state": f"in capture_end\n{REFUSED}",
    "fault-in-graph": f"in capture_model\n{FAULT}",
    "forked-process": "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "main-guard": "RuntimeError: current process has finished its bootstrapping phase.",
    "gpu-busy": "CUDA error: all CUDA-capable devices are busy or unavailable",
    "invalid-argument": "RuntimeError: HIP error: invalid argument",
    "memory-query": "in mem_get_info\nRuntimeError: HIP error: invalid argument",
    "triton-launch-size": "RuntimeError: Triton Error [HIP]:  Code: 1, Messsage: invalid argument",
    "not-supported": "ROCm error: operation not supported",
    "virtual-memory": "ggml-cuda.cu:359: HipVMM Failure: out of memory",
    "expandable-segments": "export PYTORCH_HIP_ALLOC_CONF=expandable_segments:True\nhipIpcGetMemHandle "
    "failed",
    "allocator-option": "what(): backend:hipMallocAsync requires PyTorch to be built with HIP 11.4 or newer",
    "stale-handle": "RuntimeError: HIP error: invalid resource handle",
    "unknown-runtime-error": "RuntimeError: HIP error: unknown error",
    "not-a-number": "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
    "wrong-results": "AssertionError: Tensor-likes are not close!",
    "run-diverged": "error: step 41: the loss is nan, so the run has diverged: "
    "the output of block 3 holds inf.",
    "segfault": "Segmentation fault (core dumped)",
    "heap-corruption": "free(): invalid pointer\nAborted (core dumped)",
    "arithmetic-trap": "Floating point exception (core dumped)",
    "strix-halo-crash": "AMD arch: gfx1151\nSegmentation fault (core dumped)",
    "segfault-without-code": "Device: cuda:0 AMD Radeon RX 6600\nSegmentation fault (core dumped)",
    "segfault-under-override": "HSA_OVERRIDE_GFX_VERSION=10.3.0 on an RX 6700 XT\nSIGSEGV",
    "crash-at-start": 'Windows fatal exception: access violation\n  File "torch/cuda/__init__.py", '
    "line 182 in is_available",
    "crash-in-hip": "a.out[31]: segfault at 18 ip 00007782 sp 00007fff error 4 in libamdhip64.so.6",
    "cpu-instruction": "Illegal instruction (core dumped)",
    "process-died": "Aborted (core dumped)",
    "runner-died": "Error: llama runner process has terminated: exit status 2",
}


def findings(log):
    return explain(io.BytesIO(log.encode()))


def ids(log):
    return [finding.id for finding in findings(log) if finding.id != "nothing-matched"]


@pytest.mark.parametrize("rule", rules(), ids=lambda rule: rule.id)
def test_rule_comes_first_for_its_log(rule):
    assert ids(LOGS[rule.id])[0] == rule.id


@pytest.mark.parametrize("rule", ["blas-target", "memory-fragmented", "cuda-extension", "launch-refused"])
def test_line_may_be_wrapped_anywhere(rule):
    log = LOGS[rule]
    expected = [(finding.cause, finding.fix) for finding in findings(log)]
    for width in (23, 37, 50, 61, 80):
        for lines in (textwrap.wrap(log, width), [log[i : i + width] for i in range(0, len(log), width)]):
            assert [(finding.cause, finding.fix) for finding in findings("\n".join(lines))] == expected


def test_no_fix_gives_amds_tools_to_an_nvidia_machine():
    """Each rule's log in CUDA's words, unless something in it can only be AMD's."""
    amds = re.compile(r"rocm-smi|rocminfo|amdgpu|AMD_[LS]|HSA_|HIP_|=hip\b|/opt/rocm")
    advised = {}
    for log in LOGS.values():
        log = "NVIDIA A100\n" + re.sub(r"\b(HIP|ROCm) (?=error|out of)", "CUDA ", log)
        if not re.search(
            r"(?i)hip|roc[mkbv]|amd|hsa|gfx|radeon|kfd|dkms|miopen|aiter|device-lib|gpu node", log
        ):
            advised |= {finding.id: finding.fix.partition("Source:")[0] for finding in findings(log)}
    assert {"out-of-memory", "invalid-argument", "blas-failure", "unrecognised"} <= advised.keys()
    only_amds = {"monitoring-library", "launch-refused"}  # by their cause, though not by their words
    assert {rule for rule, fix in advised.items() if amds.search(fix)} == only_amds


def test_every_mark_of_a_vendor_is_closed():
    for rule in rules():
        assert not re.search(
            "</?(amd|nvidia)", re.sub(r"(?s)<(amd|nvidia)>[^<]*</\1>", "", rule.cause + rule.fix)
        )


def test_rulebook_is_consistent():
    names = [rule.id for rule in rules()] + list(clues())
    assert len(names) == len(set(names))
    assert set(LOGS) == {rule.id for rule in rules()}
    for rule in rules():
        assert bool(rule.text) != bool(rule.refines), rule.id
        assert set(rule.refines) <= {other.id for other in rules() if other.text}, rule.id
        assert rule.source.startswith(("https://", "llmc/", "docs/")), rule.id
        assert set(rule.follows) <= {other.kind for other in rules()}, rule.id
        assert rule.fix or rule.role == "note", rule.id


def test_every_phrase_gives_the_fields_that_its_rule_quotes():
    facts = Knowledge(io.BytesIO()).facts | {"culprit": ""}
    texts = {rule.id: rule.text for rule in rules()}
    for rule in rules():
        quoted = {name for _, name, _, _ in string.Formatter().parse(rule.cause + rule.fix) if name}
        for phrase in [phrase for name in rule.refines or [rule.id] for phrase in texts[name]]:
            given = {name.decode() for name in pattern(phrase).groupindex}
            assert quoted <= given | facts.keys(), (rule.id, phrase)


def test_every_phrase_compiles_and_has_a_keyword():
    for phrase in [p for phrases in [*clues().values(), *(rule.text for rule in rules())] for p in phrases]:
        assert not pattern(phrase).search("")
        assert keywords(phrase)[0] or phrase in ("{card}", "{target}")
        assert b"|" not in b"".join(keywords(phrase))
