"""`llmhip explain` as a user meets it: reported failures, healthy logs, messy pastes and huge files."""

import io
import json
import re
import subprocess
import sys
import tracemalloc

import pytest
from click.testing import CliRunner

from llmhip._cli import main
from llmhip._diagnose.explain import explain, offer, reading, scanning
from llmhip._families import MODEL_TYPES

# For each log in failure-logs.json: the root cause, and what its text must say.
REPORTED = {
    "launch-refused-7900xtx": ("launch-refused", "PCIe atomics", "-DNDEBUG"),
    "hip-oom-wsl": ("out-of-memory", "not fragmentation", "3.4 GiB is held outside"),
    "no-kernel-image-two-devices": ("no-code-for-one-gpu", "integrated"),
    "silent-cpu-fallback": ("cpu-fallback", "57 days"),
    "cuda-extension-on-rocm-torch": ("cuda-extension", "mamba_ssm", "--no-build-isolation"),
    "cuda-oom-long-context": ("out-of-memory", "64 x 8192", "system RAM"),
    "atomics-pytorch": ("launch-refused", "PCIe atomics"),
    "atomics-vm-passthrough": ("no-pcie-atomics", "function 0"),
    "cmake-default-targets": ("no-code", "-DAMDGPU_TARGETS="),
    "rocblas-gfx1032": ("blas-target", "gfx1032", "export HSA_OVERRIDE_GFX_VERSION=10.3.0"),
    "wsl-bundled-hsa": ("wsl-runtime", "libhsa-runtime64.so"),
    "container-group-mismatch": ("container-group", "--group-add"),
    "strix-halo-firmware": ("strix-halo-firmware", "linux-firmware"),
    "debug-build-invalid-image": ("debug-build-image", "Release"),
    "sdpa-math-oom": ("attention-memory", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"),
    "hipblaslt-unsupported": ("hipblaslt-target", "Update PyTorch"),
    "triton-gfx906": ("triton-target", "gfx906"),
    "pip-isolation-cuda-torch": ("build-isolation", "--no-build-isolation"),
    "strix-halo-vram-cap": ("apu-memory-cap", "6.16.9"),
    "ipc-legacy-mode": ("ipc-handle", "HSA_ENABLE_IPC_MODE_LEGACY=0"),
}
STEP = "step   12/500 | loss 3.210000 (+0.10z)| norm 1.2000 (-0.30z)| lr 3.00e-04 | 21.00 ms | 9000 tok/s\n"
FRAGMENTED = (
    "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 1024.00 MiB (GPU 0; 16.00 GiB total "
    "capacity; 10.00 GiB already allocated; 0 bytes free; 15.50 GiB reserved in total by PyTorch)"
)
NO_CODE = "RuntimeError: HIP error: invalid device function"
HEALTHY = {
    "empty": "",
    "llmhip": "| device | Radeon RX 7900 XTX (gfx1100) |\n" + STEP + "val loss 3.1\nmax error: 1e-6\n",
    "override": "HSA_OVERRIDE_GFX_VERSION=10.3.0\nDevice 0: AMD Radeon RX 6700 XT, gfx1030 (0x1030)\n" + STEP,
    "ollama": 'env="map[CUDA_VISIBLE_DEVICES: HIP_VISIBLE_DEVICES: HSA_OVERRIDE_GFX_VERSION:]"\n'
    'msg="amdgpu version file missing"\nmsg="amdgpu is not supported" gpu_type=gfx1036\n'
    'msg="inference compute" id=0 library=rocm compute=gfx1100\n',
    "rccl": "NCCL INFO NET/Plugin: Plugin load returned 2 : librccl-net.so: cannot open shared object file\n"
    "NCCL INFO Init COMPLETE\nhipGetDevice: Returned hipSuccess\nhipEventQuery: Returned hipErrorNotReady\n",
    "torch": "/opt/amdgpu/share/libdrm/amdgpu.ids: No such file or directory\ncuda available: True\n"
    "Attempting to use hipBLASLt on an unsupported architecture! Overriding blas backend to hipblas\n",
    "vllm": "INFO 02-08 16:24:00 config.py:393] Disabled a kernel because it is not supported on AMD GPUs.\n"
    "WARNING 02-08 16:24:01 [x.py:9] Import failed: ModuleNotFoundError: No module named 'deep_ep'\n",
    "optional library": "UserWarning: No image support: libjpeg.so.9: cannot open shared object\n",
    "torch's advice": "Compile with `TORCH_USE_HIP_DSA` to enable device-side assertions.\n0 failed\n",
    "vllm's advice": "INFO If out-of-memory error occurs during CUDA graph capture, consider decreasing\n",
    "cmake": "-- Could NOT find OpenMP (missing: OpenMP_C_FOUND)\n-- Build files have been written to: /b\n",
    "probe": "/bin/sh: 1: nvidia-smi: not found\nbash: line 3: nvidia-smi: command not found\n" + STEP,
    "probe for amd": "NVIDIA A100-SXM4-80GB\n/bin/sh: 1: rocm-smi: not found\n" + STEP,
    "fine-tune": "model_name_or_path: Qwen/Qwen3-8B\n***** Running training *****\n",
    "build": "hipcc -O3 -Werror --offload-arch=gfx1100 -c error.hip\n1 warning generated. 0 errors\n",
}


def each_line(change):
    return lambda log: "\n".join(map(change, log.split("\n"))).encode()


PASTES = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "progress bar": lambda log: (" 10%|█   | 1/10\r 20%|██  | 2/10\r" + log).encode(),
    "colours": each_line(lambda line: re.sub(r"(\w+)", "\x1b[1;31m\\1\x1b[0m", line)),
    "colours without escapes": each_line(lambda line: f"[1;31m{line}[0m"),
    "ranks": each_line(lambda line: f"[rank3]: {line}"),
    "vllm": each_line(lambda line: f"(VllmWorker rank=1 pid=77) ERROR 05-05 17:03:35 [core.py:47] {line}"),
    "timestamps": each_line(lambda line: f"2025-03-05T21:10:24.2062301Z {line}"),
    "journal": each_line(lambda line: f"Mar 09 21:00:13 box python[984]: {line}"),
    "markdown": each_line(lambda line: f"> {line}"),
    "no-break spaces": lambda log: log.replace(" ", "\xa0").encode(),
    "invalid bytes": lambda log: log.encode().replace(b"rr", b"r\xffr"),
    "powershell": lambda log: log.encode("utf-16"),
}


def findings(log):
    return explain(io.BytesIO(log if isinstance(log, bytes) else log.encode()))


@pytest.fixture(scope="module")
def logs(test_data):
    return {case["id"]: case["log"] for case in json.loads((test_data / "failure-logs.json").read_text())}


def test_reported_failures(logs):
    assert logs.keys() == REPORTED.keys()
    for name, (rule, *words) in REPORTED.items():
        root = findings(logs[name])[0]
        assert (root.id, root.severity) == (rule, "error"), name
        assert all(word in root.cause + root.fix for word in words), root


@pytest.mark.parametrize("paste", PASTES)
def test_paste_changes_nothing(logs, paste):
    for log in logs.values():
        assert findings(PASTES[paste](log)) == findings(log)


def test_root_cause_then_follow_on_errors_then_noise():
    log = (
        "UserWarning: Can't initialize amdsmi - Error code: 34\n"
        "[rank1]: RuntimeError: NCCL error: unhandled cuda error\n"
        f"[rank0]: {FRAGMENTED}\nAborted (core dumped)\n"
    )
    result = CliRunner().invoke(main, ["explain", "--json"], input=log, catch_exceptions=False)
    found = json.loads(result.output)["findings"]
    assert [(f["id"], f["severity"], f["cause"].startswith("Follow-on")) for f in found] == [
        ("memory-fragmented", "error", False),
        ("collective-failed", "warning", True),
        ("process-died", "warning", True),
        ("amdsmi-noise", "note", False),
    ]
    assert "reserved 5.5 GiB" in found[0]["cause"]
    assert found[0]["evidence"] == FRAGMENTED


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_log_raises_no_alarm(name):
    found = findings(HEALTHY[name])
    assert found[0].id == "nothing-matched"
    assert {finding.severity for finding in found} == {"note"}


@pytest.mark.parametrize(("target", "is_offered"), [("gfx1153", True), ("gfx1170", False)])
def test_llmhip_is_offered_only_for_a_target_that_it_has(target, is_offered):
    first, *_ = findings(f"  Name: {target}\nRuntimeError: HIP error: invalid device function")
    assert f"PYTORCH_ROCM_ARCH={target}" in str(first)
    assert ("(llmhip)" in str(first)) == is_offered


def test_unknown_error_is_quoted_and_not_guessed_at():
    (finding,) = findings(STEP + "ValueError: the moon is in the wrong phase\n")
    assert (finding.id, finding.evidence) == ("unrecognised", "ValueError: the moon is in the wrong phase")


@pytest.mark.parametrize(
    ("machine", "rule", "advice"),
    [
        ("Device 0: AMD Radeon RX 6700 XT", "no-code", "export HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        ("Device 0: AMD Radeon RX 9070 XT", "no-code", "-DAMDGPU_TARGETS=gfx1201"),
        ("Device 0: AMD Radeon Graphics, gfx1036", "integrated-gpu", "HIP_VISIBLE_DEVICES"),
        ("Device 0: AMD Radeon 780M, gfx1103", "no-code", "HSA_OVERRIDE_GFX_VERSION=11.0.2"),
        ("Device 0: AMD Radeon RX 7900 XTX, gfx1030", "unsafe-override", "gfx1100 pose as gfx1030"),
        ("HSA_OVERRIDE_GFX_VERSION=10.3.0 on an MI210", "unsafe-override", "gfx90a pose as gfx1030"),
        ("Device 0: AMD Radeon RX 6600, gfx1030", "no-code", "gfx1032"),
        ("-DGPU_TARGETS='gfx1030;gfx1100'\nAMD arch: gfx1100", "no-code", "gfx1100"),
    ],
)
def test_targets_decide_between_causes(machine, rule, advice):
    root = findings(f"{machine}\n{NO_CODE}")[0]
    assert root.id == rule
    assert advice in root.cause + root.fix


NO_EXTENSION = "ImportError: libcudart.so.12: cannot open shared object file\n"
NO_MODULE = "ModuleNotFoundError: No module named 'yaml'\n"
NO_IMAGES = "UserWarning: Failed to load image Python extension: libc10_cuda.so: cannot open shared object\n"
STARTED = "To see the GUI go to: http://127.0.0.1:8188\n"


@pytest.mark.parametrize(
    ("log", "root"),
    [
        (NO_EXTENSION + NO_MODULE, "cuda-extension"),
        (f"WARNING: {NO_EXTENSION}{NO_MODULE}", "module-missing"),
        (f"WARNING: {NO_EXTENSION}{NO_EXTENSION}{NO_MODULE}", "cuda-extension"),
        (NO_EXTENSION + STARTED + NO_MODULE, "module-missing"),
        (NO_EXTENSION + STARTED + "KeyError: 'labels'", "unrecognised"),
        (NO_EXTENSION + STARTED + "Segmentation fault", "segfault"),
        (NO_EXTENSION + "Memory access fault by GPU node-1", "memory-fault"),
        (NO_EXTENSION + STARTED, "cuda-extension"),
        (f"Error caught was: No module named 'triton'\n{NO_CODE}", "no-code"),
        (NO_IMAGES + "Segmentation fault", "segfault"),
        (f"UserWarning: Can't initialize amdsmi - Error code: 34 {FRAGMENTED}", "memory-fragmented"),
        (
            'msg="amdgpu is not supported"\nmsg="amdgpu is supported"\nROCm error: out of memory',
            "out-of-memory",
        ),
        ("AMD arch: gfx1151\nSegmentation fault\nHSA_STATUS_ERROR_INVALID_ISA", "invalid-isa"),
        (
            "MIOpen(HIP): Warning [BuildHip] a.cpp:3:1: fatal error: 'limits' file not found\n"
            "MIOpen Error: Code object build failed",
            "cxx-headers",
        ),
        ("Error: a.json not found\n" + NO_MODULE, "module-missing"),
        ("a.c:1:2: error: 'a.h' file not found\nb.c:1:2: error: 'rocblas/b.h' file not found", "rocm-header"),
        (f"{FRAGMENTED}\n{STARTED}RuntimeError: NCCL error: remote", "memory-fragmented"),
        (
            "UserWarning: The NVIDIA driver on your system is too old\nNo CUDA GPUs are available",
            "nvidia-driver",
        ),
    ],
)
def test_error_that_ended_the_run_comes_first(log, root):
    assert findings(log)[0].id == root


@pytest.mark.parametrize(
    ("log", "root"),
    [
        ("HIP error 98 at main.hip:20", "no-code"),
        ("Failed to launch ROCm kernel: hipError_t(303)", "invalid-image"),
        ("CUDA error: 700", "memory-fault"),
        ("hip error code 2.", "out-of-memory"),
        ("CUDA error 2000 at main.cu:20", "nothing-matched"),
        ("max CUDA error 2.5e-6", "nothing-matched"),
    ],
)
def test_error_may_be_only_a_number(log, root):
    assert findings(log)[0].id == root


@pytest.mark.parametrize(
    "source",
    [
        '    raise RuntimeError("No HIP GPUs are available")',
        '--> 568     raise ValueError("CUDA out of memory")',
        "   14 |     return hipErrorOutOfMemory",
        "CHECK(p ? hipSuccess : hipErrorOutOfMemory);",
        "frame #0: c10::Error::Error(c10::SourceLocation)",
    ],
)
def test_echoed_source_is_not_an_error(source):
    assert [finding.id for finding in findings(f"{source}\n{NO_MODULE}")] == ["module-missing"]
    assert findings(source)[0].id == "nothing-matched"


def test_guess_keeps_the_other_candidates_and_their_checks():
    root = findings(f"Device 0: gfx1100\nDevice 1: gfx1036\n-DGPU_TARGETS=gfx942\n{NO_CODE}")[0]
    first, second = root.cause.splitlines()
    assert first.startswith("(1) The program is probably using the CPU's integrated GPU (gfx1036)")
    assert second.startswith("(2) The program was compiled for gfx942, but the GPU is gfx1100")
    assert re.match(r"\(1\) .*HIP_VISIBLE_DEVICES=0\n\(2\) .*AMDGPU_TARGETS=gfx1100", root.fix)


def test_environment_report_of_an_nvidia_machine_is_not_taken_for_amd():
    report = "PyTorch version: 2.4.0+cu121\nROCM used to build PyTorch: N/A\n"
    assert findings(report + "RuntimeError: No CUDA GPUs are available")[0].id == "no-gpu"


@pytest.mark.parametrize(
    ("log", "root"),
    [
        ("RCCL: ncclAllReduce: unhandled cuda error (1). The GPU's runtime refused", "collective-failed"),
        ("RCCL: ncclCommInitRank: invalid usage (5). Most often two ranks are on one GPU.", "duplicate-gpu"),
        ("run/state_00000100_00001.bin: is damaged: its checksum is wrong.", "checkpoint-damaged"),
        ("step 7: a weight is not finite, in wte, so the run has diverged.", "run-diverged"),
    ],
)
def test_rank_that_failed_comes_before_those_that_waited(log, root):
    waited = "error: rank 0: gave up after 600 s of waiting for the other ranks.\n"
    found = findings(f"{waited}error: rank 1: {log}")
    assert [(f.id, f.severity) for f in found] == [(root, "error"), ("rank-absent", "warning")]


def test_survived_error_is_only_a_warning():
    _, survived = findings(NO_EXTENSION + STARTED + NO_CODE)
    assert (survived.id, survived.severity) == ("cuda-extension", "warning")


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("OSError: /x/$(id)/libmpi_cxx.so.40: cannot open shared object file", "library libmpi_cxx.so.40 is"),
        ("libhipblas.so.2: cannot open shared object file", "libhipblas.so.2 belongs to ROCm 6"),
        ("a.c:1:2: fatal error: curl/curl.h: No such file or directory", "header curl/curl.h is"),
        ("ld: cannot find -laio;id", "libaio:"),
        ("clang: error: unsupported option '-fopenmp'", "know -fopenmp:"),
        (NO_MODULE, "lacks yaml:"),
        ("ld: a.o: undefined reference to symbol 'tigetnum@V6'", "defines tigetnum:"),
        ("lld-link: error: undefined symbol: void __cdecl launch<16>(int)", "defines launch:"),
        ("CMake Error at a.txt:1 (message):\n  ROCm version is too old", "of versions that do not go"),
    ],
)
def test_cause_names_what_is_missing(log, words):
    assert words in findings(log)[0].cause


def traceback(error, *files):
    frames = "".join(f'  File "/env/site-packages/{file}", line 9, in run\n    go()\n' for file in files)
    return f"Traceback (most recent call last):\n{frames}{error}\n"


IMPORTER = "transformers/utils/import_utils.py"
FAILED = traceback(NO_EXTENSION, IMPORTER, "mamba_ssm/ops/triton/scan.py", "torch/_ops.py")
PASSED_ON = traceback(
    "RuntimeError: Failed to import transformers.models.mamba.modeling_mamba because of the following error "
    f"(look up to see its traceback):\nError: {NO_EXTENSION}",
    "autotrain/app.py",
    IMPORTER,
)
CHAINED = f"{FAILED}The above exception was the direct cause of the following exception:\n\n{PASSED_ON}"


@pytest.mark.parametrize(
    ("log", "blamed"),
    [
        (CHAINED, ["mamba_ssm"]),
        (CHAINED * 3, ["mamba_ssm"]),  # from each rank
        (CHAINED.replace("/", "\\"), ["mamba_ssm"]),
        (FAILED + "/env/site-packages/wandb/run.py:3: UserWarning: ended early", ["mamba_ssm"]),
        (traceback(NO_EXTENSION, "vllm/attention/ops/paged.py"), ["vllm"]),
        (PASSED_ON, []),
        ("/env/site-packages/wandb/run.py:3: UserWarning: offline\n" + traceback(NO_EXTENSION), []),
    ],
)
def test_innermost_package_that_failed_is_blamed(log, blamed):
    (finding,) = (each for each in findings(log) if each.severity != "note")
    assert (finding.id, re.findall(r"probably (\w+)", finding.cause)) == ("cuda-extension", blamed)


@pytest.mark.parametrize(
    ("log", "tool"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "nvidia-smi"),
        ("sh: 1: rocm-smi: not found\ntorch.OutOfMemoryError: CUDA out of memory.", "nvidia-smi"),
        ("torch.OutOfMemoryError: HIP out of memory.", "rocm-smi"),
        ("Device 0: Radeon RX 6800\nCUDA error: out of memory", "rocm-smi"),
        ("sh: 1: nvidia-smi: not found\ntorch 2.9.0+rocm7.0\nCUDA out of memory.", "rocm-smi"),
    ],
)
def test_advice_is_for_the_logs_own_vendor(log, tool):
    (finding,) = findings(log)
    assert re.findall(r"\w+-smi|<", finding.fix) == [tool]


def test_missing_tool_is_still_a_finding_where_it_matters():
    died = "FileNotFoundError: [Errno 2] No such file or directory: 'nvidia-smi'"
    assert findings(died)[0].id == "assumes-cuda"
    assert findings("bash: rocm-smi: command not found")[0].id == "tool-missing"


def failed_in(*files):
    return traceback("torch.OutOfMemoryError: HIP out of memory.", *files)


TRAINING = "***** Running training *****\n"
LLAMA, GEMMA = (f"transformers/models/{name}/modeling_{name}.py" for name in ("llama", "gemma2"))
AUTOTRAIN = "INFO | autotrain.cli.autotrain:main:58 - Using AutoTrain configuration: conf/st.yml\n"
BERT = "transformers/models/bert/modeling_bert.py"
COSENT = "sentence_transformers/losses/CoSENTLoss.py"
OUR_JOBS = {
    "DATA --init Qwen/Qwen3-0.6B -o run": f"model_name_or_path='Qwen/Qwen3-0.6B'\n{TRAINING}{failed_in()}",
    "DATA --init MODEL --lora 16 -o run": TRAINING + failed_in(LLAMA, "peft/tuners/lora/layer.py"),
    "chats.jsonl --init /m/Meta-Llama-3.1-8B --lora 64 --base-bits 4 -o run": (
        "$ sft.py --model /m/Meta-Llama-3.1-8B --lora_r 64\nApplying chat template\nload_in_4bit=True\n"
        f"{TRAINING}{failed_in()}"
    ),
    "DATA --init google/gemma-2-2b -o run": f"model: google/gemma-2-2b;touch$IFS/x\n{TRAINING}{failed_in()}",
    "DATA --init microsoft/phi-4 -o run": f"model: microsoft/phi-4\n{TRAINING}{failed_in()}",
    "DATA --init google/gemma-3-4b-it -o run": "model: google/gemma-3-4b-it\nGemma3ForConditionalGeneration\n"
    + TRAINING
    + failed_in(),
    "DATA --init Qwen/Qwen3.5-9B -o run": f"model: Qwen/Qwen3.5-9B\n{TRAINING}{failed_in()}",
    "DATA --init Qwen/Qwen3-30B-A3B -o run": f"model: Qwen/Qwen3-30B-A3B\n{TRAINING}{failed_in()}",
    "pairs.jsonl --init a/Mamba-Codestral-7B --task pair-score --lora 16 -o run": (
        "model: a/Mamba-Codestral-7B\n" + failed_in(COSENT)
    ),
    "preferences.jsonl --init MODEL --task dpo -o run": TRAINING + failed_in("trl/dpo_trainer.py", LLAMA),
    "preferences.jsonl --init MODEL --task orpo -o run": TRAINING + failed_in("trl/orpo_trainer.py", LLAMA),
    "--config conf/st.yml": AUTOTRAIN + failed_in("autotrain/trainers/sent_transformers/__main__.py", GEMMA),
    "--config job.yml": failed_in("autotrain/trainers/clm/train_clm_sft.py", "autotrain/trainers/common.py"),
    "pairs.jsonl --init BAAI/bge-small-en --task pair-score -o run": "model: BAAI/bge-small-en\n"
    + failed_in(COSENT, BERT),
    "pairs.jsonl --init MODEL --task pair-score -o run": failed_in(COSENT, GEMMA),
    "pairs.jsonl --init Qwen/Qwen3-Embedding-0.6B --task pair -o run": "Load pretrained SentenceTransformer: "
    "Qwen/Qwen3-Embedding-0.6B\n" + failed_in("sentence_transformers/losses/MultipleNegativesRankingLoss.py"),
}
OTHER_JOBS = {
    "inference": "model: Qwen/Qwen3-8B\n" + failed_in(LLAMA),
    "no model": TRAINING + failed_in(),
    "other experts": f"model: Qwen/Qwen2-57B-A14B\n{TRAINING}{failed_in()}",
    "pictures": f"model: google/gemma-3-4b-it\n{TRAINING}pixel_values=pixel_values,\n{failed_in()}",
    "another family": f"model: microsoft/phi-2\n{TRAINING}{failed_in()}",
    "rewards": TRAINING + failed_in("trl/trainer/grpo_trainer.py", LLAMA),
    "masked words": TRAINING + failed_in(BERT),
    "another loss": TRAINING + failed_in("sentence_transformers/losses/TripletLoss.py", LLAMA),
    "mamba": AUTOTRAIN + failed_in("transformers/models/mamba/modeling_mamba.py"),
    "classes of pairs": AUTOTRAIN + "{'model': 'Qwen/Qwen3-0.6B', 'trainer': 'pair_class'}\n" + failed_in(),
    "another task": AUTOTRAIN + "Running task: image_multi_class_classification\n" + failed_in(),
    "our own": f"$ llmhip train a --init Qwen/Qwen3-8B\n{TRAINING}{failed_in(LLAMA)}",
}


@pytest.mark.parametrize("arguments", OUR_JOBS)
def test_job_that_llmhip_can_run_gets_its_command(arguments):
    root, note = findings(OUR_JOBS[arguments])
    assert (root.id, note.id, note.fix) == ("out-of-memory", "llmhip-can-run", f"llmhip train {arguments}")
    assert ("if its model is" in note.cause) == (arguments == "--config job.yml")
    options = {name for option in main.commands["train"].params for name in option.opts}
    assert {word for word in arguments.split() if word.startswith("-")} <= options


@pytest.mark.parametrize("name", OTHER_JOBS)
def test_job_that_llmhip_cannot_run_gets_no_command(name):
    assert [finding.id for finding in findings(OTHER_JOBS[name])] == ["out-of-memory"]


CODESTRAL = "mistralai/Mamba-Codestral-7B-v0.1"
FITS = f"llmhip plan {CODESTRAL} --task pair-score -b 8 -t 512 --lora 16"


def test_mamba_codestral_as_an_embedder_is_offered_with_adapters():
    settings = (
        f"{{'model': '{CODESTRAL}', 'trainer': 'pair_score', 'batch_size': 8, 'max_seq_length': 512}}\n"
    )
    root, note = findings(
        AUTOTRAIN + settings + CHAINED.replace("mamba.modeling_mamba", "mamba2.modeling_mamba2")
    )
    assert (root.id, note.fix) == ("cuda-extension", "llmhip train --config conf/st.yml --lora 16")
    assert note.cause.endswith(FITS)


def test_a_log_that_shows_only_the_missing_kernels_gets_the_plan(logs):
    missing = [
        traceback(f"ModuleNotFoundError: No module named '{name}'")
        for name in ("mamba_ssm", "causal_conv1d_cuda")
    ]
    for log in logs["cuda-extension-on-rocm-torch"], logs["pip-isolation-cuda-torch"], *missing:
        assert findings(log)[-1].fix == FITS
    assert [finding.id for finding in findings(CHAINED)] == ["cuda-extension"]  # of the first Mamba


def test_offers_are_for_the_families_that_load():
    assert {name.removesuffix("_text").replace("-", "_") for name in MODEL_TYPES} == offer.FAMILIES


def test_fix_takes_only_the_target_from_the_log():
    root = findings(f"AMD arch: gfx1201;touch$IFS/x`id`\n{NO_CODE}")[0]
    assert "=gfx1201 " in root.fix
    assert "touch" not in root.fix


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_message_may_lie_across_windows(monkeypatch, line_end):
    monkeypatch.setattr(reading, "CHUNK", 5000)
    expected = findings(FRAGMENTED)[0].cause
    padding = STEP.replace("\n", line_end) * 200
    for start in range(2500, 15000, 97):
        assert [f.cause for f in findings(padding[:start] + FRAGMENTED + line_end + padding)] == [expected]


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_memory_does_not_grow_with_the_log(tmp_path, line_end):
    path = tmp_path / "log"
    path.write_text(STEP.replace("\n", line_end) * 300_000 + NO_CODE)
    findings(NO_CODE)  # loads the rules
    tracemalloc.start()
    with path.open("rb") as stream:
        root = explain(stream)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert root.id == "no-code"
    assert len(root.evidence) < 500
    assert peak < path.stat().st_size / 2


def test_work_does_not_grow_with_repeated_failures(monkeypatch, logs):
    tried = []
    matches = scanning._matches
    monkeypatch.setattr(scanning, "_matches", lambda *args: tried.append(1) or matches(*args))
    cycle = "\n".join(logs.values()) + "\n"
    work = []
    for repeats in (150, 600):
        tried.clear()
        found = findings(cycle * repeats + "amdgpu: device lost from bus!\n" + cycle * repeats)
        assert "hardware-fault" in [finding.id for finding in found]
        work.append(len(tried))
    assert work[0] == work[1] > 0


def test_last_of_many_errors_is_seen():
    log = (f"WARNING: {NO_MODULE}" + STEP * 50) * 500 + NO_MODULE + STEP * 50
    assert findings(log)[0].id == "module-missing"


def test_reads_a_pipe():
    command = [sys.executable, "-m", "llmhip", "explain"]
    result = subprocess.run(command, input=NO_CODE, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("error: The program, or one of its libraries, was not compiled for")
    assert not result.stderr
