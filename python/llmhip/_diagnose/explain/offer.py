"""Recognises in another program's log a job that llmhip can run, and gives the command for it."""

import re

from llmhip._base.tasks import PREFERENCE_TASKS
from llmhip._diagnose.explain.scanning import Seen
from llmhip._diagnose.findings import Finding

# The folders of transformers/models/.
_ENCODERS = {"bert", "roberta", "xlm_roberta"}  # which llmhip trains only as embedders
FAMILIES = _ENCODERS | {
    "gpt2", "llama", "mistral", "mistral3", "ministral3", "qwen2", "qwen3", "qwen3_5", "smollm3", "gemma2",
    "gemma3", "granite", "granitemoehybrid", "phi3", "mamba2", "qwen3_moe", "qwen3_5_moe", "granitemoe",
    "gemma4", "gemma4_unified",
}  # fmt: skip
_OUR_MODELS = re.compile(
    r"gpt2|tinyllama|llama-?[23]\b|mistral-(7b|nemo|small-3)|ministral-3-|qwen(1\.5|2|2\.5|3|3\.[568])-|"
    r"smollm|gemma-[234]-|granite-[34]\.|phi-(3|3\.5)-(mini|medium)|phi-4|mamba-codestral|mamba2-.*-hf",
    re.I,
)
# Relatives with other experts, pictures or sound, and weights that are stored quantized.
_OTHER_MODELS = re.compile(
    r"moe|qwen2-\d+b-a\d|next|\bvl\b|vision|audio|omni|multimodal|flash|gguf|awq|gptq|bnb|fp8",
    re.I,
)
_USUAL_MAMBA = "mistralai/Mamba-Codestral-7B-v0.1"
_AUTOTRAIN_TASKS = {"lm_training", "clm", "sentence_transformers", "sent_transformers"}  # and their folders
_USUAL_RANK = "16"
_OWN_KERNELS = "It has its own kernels for Mamba-2 and DeltaNet, for AMD cards too."


def offer(seen: Seen) -> Finding | None:
    """None unless the log shows training or a Mamba's kernels, and nothing in it is beyond llmhip."""
    names = _values(seen, "model-name", "model")
    ours = [name for name in names if _OUR_MODELS.search(name.rpartition("/")[2])]
    families = set(_values(seen, "model-code", "package"))
    tasks = set(_values(seen, "autotrain-task", "package"))
    is_known = bool(ours or families)
    if (
        seen["other-objective"]
        or (seen["not-only-causal"] and not is_known)
        or seen["llmhip"]
        or families - FAMILIES
        or tasks - _AUTOTRAIN_TASKS
        or any(_OTHER_MODELS.search(name.rpartition("/")[2]) for name in names)
        or (names and not ours and not families)
    ):
        return None

    embedding = next((task for task in ("pair-score", "pair") if seen[f"{task}-loss"]), "")
    model = next(iter(ours + names), "MODEL")
    # Few cards hold all the gradients of such a model, and sentence-transformers has no LoRA by default.
    is_large = bool(embedding) and any(
        float(size) >= 7 for size in re.findall(r"-(\d+\.?\d*)b\b", model, re.I)
    )
    if seen["autotrain-file"] or (tasks and seen["autotrain"]):
        file = next(iter(_values(seen, "autotrain-file", "path")), "job.yml")
        job, command = "this autotrain job from its own file", f"llmhip train --config {file}"
        command += f" --lora {_USUAL_RANK}" * is_large
        clue = "autotrain-file" if seen["autotrain-file"] else "autotrain"
    elif embedding or (
        is_known and seen["training"] and not (seen["sentence-transformers"] or families & _ENCODERS)
    ):
        job = "this sentence-transformers job" if embedding else "this fine-tuning job"
        command = _command(seen, model, embedding, is_large)
        clue = f"{embedding}-loss" if embedding else "training"
    elif seen["scan-kernels"]:
        return _offer_of_kernels(seen, ours[0] if ours else "")
    else:
        return None
    condition = "" if is_known else ", if its model is of a family that docs/families.md lists"
    fitting = "Add --plan to see whether it fits."
    if is_large:
        fitting = f"A model of that size needs adapters. To see that it fits: {_plan(seen, model, embedding)}"
    kernels = f" {_OWN_KERNELS}" * bool(seen["scan-kernels"])
    cause = f"llmhip can run {job}{condition}. It needs no PyTorch, and slices each batch to fit the card."
    return Finding("llmhip-can-run", "note", f"{cause}{kernels} {fitting}", seen[clue][0].quote, command)


def _offer_of_kernels(seen: Seen, model: str) -> Finding:
    """For a log that ends before it shows the job."""
    example = "" if model else ", such as Mamba-Codestral"
    cause = (
        f"llmhip can fine-tune Mamba-2, Granite's hybrids and Qwen3.5 without that package. {_OWN_KERNELS} "
        f"This shows whether an embedder fits{example}. For text or chats, leave out --task."
    )
    command = _plan(seen, model or _USUAL_MAMBA, "pair-score")
    return Finding("llmhip-can-run", "note", cause, seen["scan-kernels"][0].quote, command)


def _plan(seen: Seen, model: str, task: str) -> str:
    batch, length = (
        [usual, *_values(seen, clue, "number")][-1]
        for clue, usual in (("batch-size", 8), ("sequence-length", 512))
    )
    return f"llmhip plan {model} --task {task} -b {batch} -t {length} --lora {_USUAL_RANK}"


def _command(seen: Seen, model: str, embedding: str, is_large: bool) -> str:
    data = "pairs.jsonl" if embedding else "chats.jsonl" if seen["chats"] else "DATA"
    if preference := next((task for task in PREFERENCE_TASKS if seen[f"{task}-loss"]), ""):
        data = "preferences.jsonl"
    words = ["llmhip train", data, "--init", model]
    if embedding or preference:
        words += ["--task", embedding or preference]
    if is_large or seen["lora"] or seen["four-bit"]:  # a 4-bit model trains only through adapters
        ranks = [rank for rank in _values(seen, "lora-rank", "number") if 1 <= int(rank) <= 1024]
        words += ["--lora", next(iter(ranks), _USUAL_RANK)]
    if seen["four-bit"]:
        words += ["--base-bits", "4"]
    return " ".join([*words, "-o", "run"])


def _values(seen: Seen, clue: str, field: str) -> list[str]:
    return [sighting.fields[field] for sighting in seen[clue]]
