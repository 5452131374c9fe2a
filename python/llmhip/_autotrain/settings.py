"""What each key of an autotrain file comes to. Defaults are those of autotrain, not ours."""

import difflib
from importlib.util import find_spec

from llmhip._autotrain.keys import Keys
from llmhip._autotrain.splits import data_settings
from llmhip._base.errors import UserError
from llmhip._base.files import as_file_name
from llmhip._base.tasks import PREFERENCE_TASKS
from llmhip._models.descriptors import is_descriptor
from llmhip._models.sources import describe_source
from llmhip._settings import Settings

_PAIR_TRAINERS = ("pair_score", "pair", "triplet", "qa")
# Each spelling of a task, with the trainer that it stands for.
_TASKS = {
    **dict.fromkeys(["llm", "llm-generic", "lm_training"], "default"),
    **{f"llm-{trainer}": trainer for trainer in ("sft", *PREFERENCE_TASKS)},
    **{
        prefix + suffix: suffix[1:] or "pair_score"
        for prefix in ("sentence-transformers", "sentence_transformers", "st")
        for suffix in ("", *(f":{trainer}" for trainer in _PAIR_TRAINERS))
    },
}
_OPTIMIZERS = {
    **dict.fromkeys(
        ["adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit", "adamw"], "adamw"
    ),
    **dict.fromkeys(["adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"], "adamw8"),
}
# One cycle is all that autotrain can ask for. Its form offers cosine_warmup.
_COSINES = ("cosine", "cosine_with_restarts", "cosine_warmup")
_POLYNOMIAL_END = 1e-7
_USUAL_BLOCK, _SHORT_CONTEXT, _USUAL_LOGGING_STEPS = 1024, 2048, 25

# The keys that an option on the command line takes the place of.
_OVERRIDDEN_BY = {
    "optimizer": ["optimizer"], "schedule": ["scheduler"], "precision": ["mixed_precision"],
    "base_bits": ["quantization"], "seq_len": ["block_size", "max_seq_length"], "tensorboard": ["log"],
    "val_every": ["eval_strategy"], "val_epochs": ["eval_strategy"], "lora_targets": ["target_modules"],
}  # fmt: skip
_ADAPTER_KEYS = ("quantization", "target_modules", "merge_adapter", "lora_r", "lora_alpha", "lora_dropout")
_STOPPING_KEYS = ("early_stopping_patience", "early_stopping_threshold")
_IDLE = {
    "nothing is ever uploaded": ("username", "push_to_hub"),
    "texts are packed, not padded": ("padding",),
    "llmhip has its own kernels": ("use_flash_attention_2", "unsloth"),
    "the memory plan fits the job to the card": ("auto_find_batch_size", "disable_gradient_checkpointing"),
    "for several GPUs, give --gpus": ("distributed_backend",),
    "every step is logged": ("logging_steps",),
    "autotrain reads it only for other tasks": (
        *_ADAPTER_KEYS, *_STOPPING_KEYS, "peft", "block_size", "model_max_length", "add_eos_token",
        "chat_template", "text_column", "prompt_text_column", "rejected_text_column", "model_ref", "dpo_beta",
        "max_prompt_length", "max_completion_length", "max_seq_length", "max_target_length",
        "sentence1_column", "sentence2_column", "sentence3_column", "target_column",
    ),
}  # fmt: skip
_USUAL_SLIPS = {
    "learning_rate": "lr", "num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size",
    "lr_scheduler_type": "scheduler", "optim": "optimizer", "text": "text_column",
}  # fmt: skip


def settings_of(keys: Keys, given: Settings) -> Settings:
    """`given` is the command line, which the caller lays over the answer."""
    keys.overridden = {key for option in given for key in _OVERRIDDEN_BY.get(option, ())}
    trainer = _trainer(keys)
    is_pairs = trainer in _PAIR_TRAINERS
    settings = _steps(keys, is_pairs) | _optimizer(keys) | _machine(keys) | {"export": "model"}
    if is_pairs:
        settings |= _pairs(keys, trainer)
    else:
        read = _preferences if trainer in PREFERENCE_TASKS else _texts
        settings |= read(keys, trainer, given) | _adapters(keys, given)
    keys.require_no_refusal()
    for name, key, example in (
        ("out", "project_name", "project_name: run"),
        ("init", "model", "base_model: gpt2"),
    ):
        keys.text(key)
        settings[name] = given.get(name) or keys.required(key, example)
    context = _context_of(keys, settings["init"], is_from_file="init" not in given)
    settings["seq_len"] = _longest_text(keys, context) if is_pairs else _block(keys, context)
    settings |= data_settings(keys, given, is_pairs)
    validates = "val_data" in settings | given or (settings | given).get("val_fraction")
    settings |= _validation(keys, is_pairs) if validates else {}
    for name in ("eval_strategy",) * (not validates) + _STOPPING_KEYS * (
        is_pairs and "patience" not in settings
    ):
        keys.idle(name, "nothing is validated during the run")
    _account_for_the_rest(keys)
    return settings


def _trainer(keys: Keys) -> str:
    task = keys.required("task", "task: llm-sft").strip().lower()
    if task not in _TASKS:
        raise keys.error(
            "task",
            "is not supported. Of autotrain's tasks, llmhip has llm, llm-sft, llm-dpo, llm-orpo, "
            "and sentence-transformers with :pair_score, :pair, :triplet or :qa.",
        )
    trainers = _PAIR_TRAINERS if _TASKS[task] in _PAIR_TRAINERS else ("default", "sft", *PREFERENCE_TASKS)
    if (trainer := keys.word("trainer", _TASKS[task])) not in trainers:
        raise keys.error("trainer", f"is not supported. With this task, choose {' or '.join(trainers)}.")
    return trainer


def _steps(keys: Keys, is_pairs: bool) -> Settings:
    epochs, batch_size, accumulate = (3, 8, 1) if is_pairs else (1, 2, 4)
    settings: Settings = {
        "epochs": keys.number("epochs", epochs, least=0.001),
        "batch_size": keys.whole("batch_size", batch_size),
        "accumulate": keys.whole("gradient_accumulation", accumulate),
        "seed": keys.whole("seed", 42, least=0),
    }
    if keys.text("save_total_limit"):  # otherwise ours, by which a damaged one has another to fall back on
        settings["keep_checkpoints"] = keys.whole("save_total_limit", 1, least=0)
    return settings


def _optimizer(keys: Keys) -> Settings:
    rate, name, schedule = (
        keys.number("lr", 3e-5),
        keys.word("optimizer", "adamw_torch"),
        keys.word("scheduler", "linear"),
    )
    if name == "adamw_hf":
        keys.replace("optimizer", "adamw_torch, which differs in where it adds epsilon")
    elif name not in _OPTIMIZERS:
        keys.refuse("optimizer", "Choose adamw_torch or adamw_bnb_8bit.")
    ends = dict.fromkeys(["linear", "constant", *_COSINES], 0.0)
    ends |= {"constant_with_warmup": 1, "polynomial": _POLYNOMIAL_END / max(rate, _POLYNOMIAL_END)}
    if schedule not in ends:
        keys.refuse("scheduler", "Choose linear, cosine, constant, constant_with_warmup or polynomial.")
    if schedule == "constant" and "scheduler" not in keys.overridden:
        keys.idle("warmup_ratio", "the constant schedule has no warm-up, unlike constant_with_warmup")
    return {
        "learning_rate": rate,
        "optimizer": _OPTIMIZERS.get(name, "adamw"),
        "beta2": 0.999,
        "weight_decay": keys.number("weight_decay", 0.0),
        "max_norm": keys.number("max_grad_norm", 1.0),
        "schedule": "cosine" if schedule in _COSINES else "constant" if schedule == "constant" else "linear",
        "final_lr_fraction": ends.get(schedule, 0),
        "warmup_ratio": keys.number("warmup_ratio", 0.1, most=1),
    }


def _machine(keys: Keys) -> Settings:
    settings: Settings = {}
    if not keys.word("backend", "local").startswith("local"):
        keys.replace("backend", "local: the job runs on this machine")
    precision = keys.word("mixed_precision")
    if precision in ("no", "fp32"):
        settings["precision"] = "fp32"
    elif precision == "fp16":
        keys.replace("mixed_precision", "bf16, which needs no loss scaling (on most CPUs, by fp32)")
    elif precision == "none":
        keys.replace("mixed_precision", "bf16 where that is faster, unless you give --precision fp32", "none")
    elif precision != "bf16":
        raise keys.error("mixed_precision", "is not a precision. Choose bf16, fp16 or none.")
    log = keys.word("log")
    if log == "tensorboard" and find_spec("tensorboardX"):
        settings["tensorboard"] = True
    elif log != "none":
        way_out = "pip install tensorboardX" if log == "tensorboard" else "set it to tensorboard"
        keys.replace("log", f"the run's events.log. For TensorBoard's files, {way_out}")
    return settings


def _pairs(keys: Keys, trainer: str) -> Settings:
    texts = {"first_column": keys.text("sentence1_column"), "second_column": keys.text("sentence2_column")}
    if trainer == "pair_score":
        return texts | {"task": "pair-score", "score_column": keys.text("target_column")}
    # The others share one loss, which takes a third column for hard negatives.
    negative = keys.text("sentence3_column") or "negative" * (trainer == "triplet")
    return texts | {"task": "pair", "negative_column": negative}


def _chat_template(keys: Keys) -> str:
    if (template := keys.word("chat_template")) not in ("none", "tokenizer", "chatml", "zephyr"):
        keys.refuse("chat_template", "Choose tokenizer, chatml, zephyr or null.")
    return template


def _preferences(keys: Keys, trainer: str, given: Settings) -> Settings:
    keys.text("max_prompt_length")
    keys.replace("max_prompt_length", "the whole prompt: only block_size cuts a pair", 128)
    if trainer == "dpo" and keys.text("max_completion_length"):
        keys.replace("max_completion_length", "the whole reply: only block_size cuts a pair")
    if trainer == "dpo" and keys.switch("peft"):
        keys.idle("model_ref", "with peft, the reference is the base model")
    elif trainer == "dpo" and keys.text("model_ref") not in (None, keys.text("model")):
        keys.refuse("model_ref", "The reference is the model that the run starts from. Leave it out.")
    settings: Settings = {
        "task": trainer,
        "chat_template": _chat_template(keys),
        "prompt_column": keys.text("prompt_text_column"),
        "chosen_column": keys.text("text_column"),
        "rejected_column": keys.text("rejected_text_column"),
    }
    return settings | ({"beta": keys.number("dpo_beta", 0.1, least=1e-6)} if trainer == "dpo" else {})


def _texts(keys: Keys, trainer: str, given: Settings) -> Settings:
    if trainer == "default" and not keys.switch("add_eos_token", True):
        keys.refuse("add_eos_token", "An end-of-text token always separates the texts. Set it to true.")
    column, template = keys.text("text_column") or "text", _chat_template(keys)
    if "template" in given:  # which builds each text from other columns
        keys.idle("chat_template", "--template makes the texts")
        return {}
    if given.get("task") == "chat" and template == "none":  # the column then holds plain text, not the chats
        return {}
    return {"column": column, "chat_template": None if template == "none" else template}


def _adapters(keys: Keys, given: Settings) -> Settings:
    asked = keys.switch("peft")
    if not given.get("lora", asked):
        for name in _ADAPTER_KEYS:
            keys.idle(name, "all weights are trained, as peft is off")
        return {"lora": 0}  # or the adapters of the run, or of its base model, would go on
    modules = keys.word("target_modules", "all-linear").replace(" ", "")
    if keys.is_null("target_modules"):  # which stands for PEFT's choice for the family
        keys.refuse("target_modules", "Name the matrices, or set it to all-linear.")
    if keys.number("lora_dropout", 0.05, most=1):
        keys.replace("lora_dropout", "0: adapters have no dropout here", 0.05)
    bits = "none" if keys.is_null("quantization") else keys.word("quantization", "int4" if asked else "none")
    if bits == "int8":
        keys.replace("quantization", "a base that is not rounded. For less memory, set it to int4")
    elif bits not in ("int4", "none"):
        keys.refuse("quantization", "Choose int4, int8 or null.")
    return {
        "lora": keys.whole("lora_r", 16, most=1024),
        "lora_alpha": keys.whole("lora_alpha", 32),
        "lora_targets": None if modules == "all-linear" else modules,
        "base_bits": 4 if bits == "int4" else 16,
        "export": "model" if keys.switch("merge_adapter") else "adapter",
    }


def _context_of(keys: Keys, model: str, is_from_file: bool) -> int | None:
    """From its config alone, so that a model of another kind is refused before any download."""
    if is_descriptor(model):
        return None
    try:
        with keys.access():
            return describe_source(as_file_name(model)).config.context
    except UserError as error:
        if not is_from_file:
            raise
        raise keys.error("model", f"cannot be used. {error}") from error


def _block(keys: Keys, context: int | None) -> int:
    asked, limit = keys.whole("block_size", -1, least=-1), keys.whole("model_max_length", 2048)
    why = "model_max_length"
    if context and (context <= _SHORT_CONTEXT or context < limit):
        limit, why = context, "the model's context"
    if asked > limit:
        keys.replace("block_size", f"{limit:,}, {why}")
    return min(asked if asked > 0 else _USUAL_BLOCK, limit)


def _longest_text(keys: Keys, context: int | None) -> int | None:
    """Autotrain never applies this key, so a file without it has had the model's whole context."""
    if not keys.text("max_seq_length"):
        return None
    asked = keys.whole("max_seq_length", 128)
    if context and asked > context:
        keys.replace("max_seq_length", f"{context:,}, the model's context")
    return min(asked, context or asked)


def _validation(keys: Keys, is_pairs: bool) -> Settings:
    strategy = keys.word("eval_strategy", "epoch")
    if strategy == "no":
        return {"val_every": 0}
    if strategy == "steps":
        every = keys.whole("logging_steps", -1, least=-1)
        settings: Settings = {"val_every": every if every > 0 else _USUAL_LOGGING_STEPS}
    elif strategy == "epoch":
        settings = {"val_epochs": 1}
    else:
        raise keys.error("eval_strategy", "is not a strategy. Choose epoch or steps.")
    if is_pairs:
        settings["patience"] = keys.whole("early_stopping_patience", 5)
        settings["min_gain"] = keys.number("early_stopping_threshold", 0.01)
    return settings


def _account_for_the_rest(keys: Keys) -> None:
    reasons = {name: why for why, names in _IDLE.items() for name in names}
    for name in keys.left_over():
        close = (
            [_USUAL_SLIPS[name]]
            if name in _USUAL_SLIPS
            else difflib.get_close_matches(name, keys.taken | reasons.keys(), 1, 0.7)
        )
        keys.idle(
            name,
            reasons.get(name) or "autotrain has no such key" + "".join(f", but has {each}" for each in close),
        )
