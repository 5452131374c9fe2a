"""Every setting of `llmhip train`, once, in the order of its --help. One with no help is left out of that.

The options, the keys of a settings file and of the Python API, the trainer's flags and what a run remembers
all follow from here. The trainer checks the ranges and choices of its own flags.
"""

from enum import Flag, auto
from typing import Any, NamedTuple, get_args

from click import FLOAT, INT, Choice, IntRange

from llmhip._base.tasks import TaskName
from llmhip._settings import values
from llmhip._settings.values import COUNT, PATH, POSITIVE, TEXT, NameList, Number, WholeChoice


class Use(Flag):
    FLAG = auto()  # is handed to the trainer, under the same name
    STAGED = auto()  # decides the weights, or which of them are the best, so a change begins a stage
    FIXED = auto()  # cannot change once a run has trained
    READS = auto()  # says how the inputs become shards, so `prepare` has it too
    ONCE = auto()  # is asked for once, or lies outside the run folder, so the run does not remember it
    FILE = auto()  # may name a file


FLAG, STAGED, FIXED, READS, ONCE, FILE = Use
NONE, LEARNS, FORMS = Use(0), FLAG | STAGED, READS | FIXED
_PLACEHOLDERS = {type(INT): "N", IntRange: "N", type(FLOAT): "X", Number: "X"}


class Setting(NamedTuple):
    spellings: list[str]
    use: Use
    instead_of: str  # the setting that says the same in other terms
    option: dict[str, Any]  # as click takes it

    @property
    def name(self) -> str:
        return self.spellings[-1].partition("/")[0].lstrip("-").replace("-", "_")


def _row(spellings: str, kind: Any, use: Use, help: str = "", instead_of: str = "", **option: Any) -> Setting:
    option |= {"is_flag": True} if kind is bool else {"type": kind}
    if type(kind) in _PLACEHOLDERS:
        option.setdefault("metavar", _PLACEHOLDERS[type(kind)])
    return Setting(spellings.split(), use, instead_of, option | {"help": help, "hidden": not help})


def _column(role: str, help: str, usual: str) -> Setting:
    return _row(f"--{role}-column", TEXT, FORMS, f"{help}.  [default: {usual}...]", metavar="NAME")


_FORMATS = ["text", "jsonl", "json", "csv", "tsv", "unquoted", "parquet", "arrow", "xlsx"]
_GROUPS: dict[str, list[Setting]] = {}  # by their headings in --help
# fmt: off
_GROUPS["The run"] = [
    Setting(["inputs"], FILE, "", {"metavar": "INPUT...", "nargs": -1}),
    _row("-o --out", PATH, FILE | ONCE, "The run folder.  [required]", metavar="DIR"),
    _row("--init", str, FILE | FIXED, "A hub name, a model's folder or file, a run folder, or a new model's "
         "descriptor.  [default: gpt2]", metavar="MODEL"),
    _row("--task", Choice(get_args(TaskName)), FORMS, "Learn all of a text, the replies in chats, or which "
         "of two replies is better; or make an embedder, of pairs with a score or of pairs that match.  "
         "[default: text, chat or dpo, as the data is]"),
    _row("--config", PATH, ONCE, "Settings in YAML or TOML, or a job of autotrain's. The command line wins.",
         metavar="FILE"),
    _row("--earlier", str, NONE, multiple=True),
]
_GROUPS["Length and batch"] = [
    _row("-x --steps", IntRange(min=0), LEARNS, "Training steps."),
    _row("--epochs", POSITIVE, NONE, "Epochs to train for, in place of --steps.", "steps"),
    _row("-b --batch-size", COUNT, LEARNS, "Sequences in each GPU's batch, or pairs over all GPUs."),
    _row("-t --seq-len", COUNT, LEARNS, "Tokens in a sequence, or the most in a pair's text."),
    _row("-d --tokens-per-step", INT, LEARNS, "Tokens to accumulate gradients over."),
    _row("--accumulate", COUNT, NONE, "Batches in a step, in place of --tokens-per-step.", "tokens_per_step"),
]
_GROUPS["Learning"] = [
    _row("-l --learning-rate", Number(min=0), LEARNS, "Peak learning rate."),
    _row("-k --schedule", str, LEARNS, "The learning rate's schedule: cosine, linear, constant or wsd.  "
         "[default: cosine]", metavar="NAME"),
    _row("-u --warmup", INT, LEARNS, "Warm-up steps.  [default: 5% of the steps, up to 700]"),
    _row("--warmup-ratio", Number(0, 1), NONE, "Warm-up as a share of the steps.", "warmup"),
    _row("-c --weight-decay", FLOAT, LEARNS, "Applies to matrices.  [default: 0.1, or 0 with --lora]"),
    _row("--optimizer", str, LEARNS, "adamw, adamw8 or muon.  [default: adamw]", metavar="NAME"),
    _row("--beta", POSITIVE, LEARNS, "For dpo, how close to stay to the starting model; for orpo, the "
         "weight of the odds ratio.  [default: 0.1]"),
    _row("--seed", INT, LEARNS, "The random seed, for new weights and the order of the data.  [default: 42]"),
]
_GROUPS["LoRA"] = [
    _row("--lora", IntRange(0, 1024), FLAG | FIXED, "Train adapters, and freeze the model. 16 suits most "
         "jobs.  [default: the model's own, or 0]", metavar="RANK"),
    _row("--lora-alpha", POSITIVE, FLAG | FIXED,
         "Adapters are scaled by this over their rank.  [default: the rank]"),
    _row("--lora-targets", NameList(), FLAG | FIXED, "The matrices to adapt, by PEFT's names, as in "
         "q_proj,v_proj.  [default: all-linear]", metavar="NAMES"),
    _row("--base-bits", WholeChoice(["16", "4"]), FLAG | FIXED,
         "4 keeps the frozen matrices in NF4.  [default: 16]"),
]
_GROUPS["Validation"] = [
    _row("--val-fraction", Number(0, 1, max_open=True), FORMS,
         "Share of the data to hold out for validation; 0 is none.  [default: 0.1, or less for large data]"),
    _row("--val-data", str, READS | FILE, "Validate on this. May be repeated.", "val_fraction",
         metavar="INPUT", multiple=True),
    _row("--val-split", str, FORMS, "Split of a data set in --val-data.", metavar="NAME",
         default="validation"),
    _row("-v --val-every", INT, LEARNS, "Steps between validations."),
    _row("--val-epochs", POSITIVE, NONE, "Epochs between validations, in place of --val-every.", "val_every"),
    _row("--patience", INT, LEARNS, "Stop if this many validations show no progress.  [default: never]"),
]
_GROUPS["Device"] = [
    _row("--device", str, FLAG, "auto, cpu, gpu or gpu:N.", default="auto", callback=values.device_name),
    _row("--gpus", IntRange(1, 64), STAGED, "Ranks to launch, one for each GPU.", default=1),
    _row("--threads", INT, FLAG, "CPU threads.  [default: one for each core]"),
    _row("--precision", str, FLAG, "fp32, bf16 or auto.  [default: auto, the faster]", metavar="NAME"),
    _row("--memory", str, FLAG, "Use at most this much of the device, as in 8GiB.", metavar="SIZE"),
]
_GROUPS["Reading the data"] = [
    _row("--format", Choice(_FORMATS), FORMS, "text, jsonl, json, csv, tsv, parquet, arrow, xlsx, or "
         "unquoted for a table whose quotes are text. Without it, the suffix decides.", metavar="NAME"),
    _row("--encoding", str, FORMS, "Encoding of the files.", default="utf-8", callback=values.text_encoding),
    _row("--subset", str, FORMS, "Configuration of a Hugging Face data set.", metavar="NAME"),
    _row("--split", str, FORMS, "Split of a Hugging Face data set.", metavar="NAME", default="train"),
    _row("--tokenizer", str, FORMS | FILE, "gpt2, bytes, or a model's folder or hub name.", default="gpt2"),
    _row("--markers", Choice(["token", "text"]), FORMS,
         "What a special token such as <|endoftext|> in the text becomes.", default="token"),
    _row("--chat-template", Choice(["tokenizer", "chatml", "zephyr", "none"]), FORMS,
         "Write chats in this template, and learn them whole, or with --task chat only the replies. With "
         "none, dpo and orpo take their texts as they are."),
    _row("--date", str, FORMS, "The date to give a chat template that writes one.  [default: today]",
         metavar="YYYY-MM-DD",
         callback=values.iso_date),
]
_GROUPS["Columns"] = [
    _row("--column", TEXT, FORMS, "Column of the text or messages.  [default: text]", metavar="NAME"),
    _row("--template", TEXT, FORMS, r"Joins columns, as in '{prompt}\n{solution}'."),
    _column("first", "Of a pair's first text", "sentence1, anchor, query"),
    _column("second", "Of its second text", "sentence2, positive, answer"),
    _column("score", "For pair-score", "score, similarity, label"),
    _column("negative", "Column of hard negatives for --task pair, or '' for none", "negative, negative_1"),
    _column("prompt", "For dpo and orpo", "prompt, question, messages"),
    _column("chosen", "Of the better reply", "chosen, chosen_response"),
    _column("rejected", "Of the worse reply", "rejected, rejected_response"),
]
_GROUPS["Output"] = [
    _row("-n --checkpoint-every", INT, FLAG, "Steps between checkpoints."),
    _row("--export", Choice(["model", "adapter"]), NONE,
         "At the end, make DIR a Hugging Face or PEFT folder too."),
    _row("--tensorboard/--no-tensorboard", bool, NONE, "Log to DIR/tensorboard too."),
    _row("--json", bool, ONCE, "Print the trainer's events, one JSON object a line."),
]
# The trainer's other flags, by their use and their type. A test holds them to its --help.
_PASSED = {
    (LEARNS, INT): "--pack, -m --val-batches, -a --overfit",
    (LEARNS, FLOAT): "-q --final-lr-fraction, -sl --skip-loss, -sg --skip-norm, --beta2, --balance, "
                     "--max-norm, --min-gain",
    (FLAG, INT): "-nk --keep-checkpoints, -nm --keep-every, -s --sample-every, -g --sample-length, "
                 "--top-k, -r --recompute, --slice, --head-chunk, --offload, "
                 "--keep-blocks, --host-tables, --shard-blocks, --stream-blocks, "
                 "-lg --gpu-status-every, -z --zero-stage, --timeout, -w --master-weights",
    (FLAG, FLOAT): "--temperature, --top-p",
    (FLAG, TEXT): "--prompt",
    (FLAG, str): "--prompt-tokens, --collectives, -f --tf32, -ge --gelu-fusion",
    (FLAG | ONCE, str): "--hellaswag, --dump-state",
    (FLAG | ONCE, bool): "--plan, --profile",
}
# fmt: on
_ROWS = [row for rows in _GROUPS.values() for row in rows]
_ROWS += [_row(each, kind, use) for (use, kind), flags in _PASSED.items() for each in flags.split(",")]

TABLE = {row.name: row for row in _ROWS}
GROUPS = {heading: [row.name for row in rows] for heading, rows in _GROUPS.items()}
# What the trainer and other trainers call these, where the spelling gives no hint.
SYNONYMS = {
    "lora_r": "lora", "lora_rank": "lora", "load_in_4bit": "base_bits",
    "target_modules": "lora_targets", "lora_target_modules": "lora_targets",
    "lr": "learning_rate", "block_size": "seq_len", "output": "out",
    "model": "init", "e": "init", "data": "inputs", "i": "inputs",
}  # fmt: skip
