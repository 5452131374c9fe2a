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
    _row("--init", str, FILE | FIXED, "The model to start from: a hub name, a model's folder or file, a run "
         "folder, or a new model's shape, such as layers=4,channels=256,heads=4.  [default: gpt2]",
         metavar="MODEL"),
    _row("--task", Choice(get_args(TaskName)), FORMS, "text learns every token, and chat only the replies. "
         "dpo and orpo learn which of two replies is better. pair-score and pair train an embedding model, "
         "on pairs that have a score or that match.  [default: text, chat or dpo, to suit the data]"),
    _row("--config", PATH, ONCE, "Settings in YAML or TOML, or an AutoTrain config. Options on the command "
         "line override it.", metavar="FILE"),
    _row("--earlier", str, NONE, multiple=True),
]
_GROUPS["Length and batch"] = [
    _row("-x --steps", IntRange(min=0), LEARNS, "Training steps."),
    _row("--epochs", POSITIVE, NONE, "Epochs to train for, in place of --steps.", "steps"),
    _row("-b --batch-size", COUNT, LEARNS, "Sequences in each GPU's batch. For tasks on pairs, the pairs in "
         "all GPUs' batches together."),
    _row("-t --seq-len", COUNT, LEARNS, "Tokens in a sequence. For pairs, longer texts are cut to this."),
    _row("-d --tokens-per-step", INT, LEARNS, "Tokens in a step. Above one batch, gradients accumulate."),
    _row("--accumulate", COUNT, NONE, "Batches in a step, in place of --tokens-per-step.", "tokens_per_step"),
]
_GROUPS["Learning"] = [
    _row("-l --learning-rate", Number(min=0), LEARNS, "Peak learning rate."),
    _row("-k --schedule", str, LEARNS, "The learning rate's schedule: cosine, linear, constant or wsd.  "
         "[default: cosine]", metavar="NAME"),
    _row("-u --warmup", INT, LEARNS, "Warm-up steps.  [default: 5% of the steps, up to 700]"),
    _row("--warmup-ratio", Number(0, 1), NONE, "Warm-up as a share of the steps.", "warmup"),
    _row("-c --weight-decay", FLOAT, LEARNS, "Weight decay, for matrices only.  [default: 0.1, or 0 with "
         "--lora]"),
    _row("--optimizer", str, LEARNS, "adamw, adamw8 or muon.  [default: adamw]", metavar="NAME"),
    _row("--beta", POSITIVE, LEARNS, "For dpo, how close to stay to the starting model; for orpo, the "
         "weight of the odds ratio.  [default: 0.1]"),
    _row("--seed", INT, LEARNS, "The random seed, for new weights and the order of the data.  [default: 42]"),
]
_GROUPS["LoRA"] = [
    _row("--lora", IntRange(0, 1024), FLAG | FIXED, "Freeze the model, and train LoRA adapters of this rank. "
         "16 suits most jobs.  [default: the model's own, or 0]", metavar="RANK"),
    _row("--lora-alpha", POSITIVE, FLAG | FIXED,
         "Adapters are scaled by alpha / rank.  [default: the rank]"),
    _row("--lora-targets", NameList(), FLAG | FIXED, "The matrices to adapt, by PEFT's names, as in "
         "q_proj,v_proj.  [default: all-linear]", metavar="NAMES"),
    _row("--base-bits", WholeChoice(["16", "4"]), FLAG | FIXED,
         "4 keeps the frozen model in 4-bit NF4, as QLoRA does.  [default: 16]"),
]
_GROUPS["Validation"] = [
    _row("--val-fraction", Number(0, 1, max_open=True), FORMS,
         "Share of the data to hold out for validation; 0 is none.  [default: 0.1, or less for large data]"),
    _row("--val-data", str, READS | FILE, "Validation data, in place of a held-out share. May be repeated.",
         "val_fraction", metavar="INPUT", multiple=True),
    _row("--val-split", str, FORMS, "Split of a hub data set in --val-data.", metavar="NAME",
         default="validation"),
    _row("-v --val-every", INT, LEARNS, "Steps between validations."),
    _row("--val-epochs", POSITIVE, NONE, "Epochs between validations, in place of --val-every.", "val_every"),
    _row("--patience", INT, LEARNS, "Stop early if the loss has not improved in this many validations.  "
         "[default: never]"),
]
_GROUPS["Device"] = [
    _row("--device", str, FLAG, "auto, cpu, gpu or gpu:N.", default="auto", callback=values.device_name),
    _row("--gpus", IntRange(1, 64), STAGED, "How many GPUs to train on, with a process for each.", default=1),
    _row("--threads", INT, FLAG, "CPU threads.  [default: one for each core]"),
    _row("--precision", str, FLAG, "fp32, bf16 or auto.  [default: auto, the faster]", metavar="NAME"),
    _row("--memory", str, FLAG, "Use at most this much device memory, as in 8GiB.", metavar="SIZE"),
]
_GROUPS["Reading the data"] = [
    _row("--format", Choice(_FORMATS), FORMS, "text, jsonl, json, csv, tsv, parquet, arrow, xlsx, or "
         "unquoted for a table whose quotes are text. Without it, the suffix decides.", metavar="NAME"),
    _row("--encoding", str, FORMS, "Encoding of the files.", default="utf-8", callback=values.text_encoding),
    _row("--subset", str, FORMS, "Configuration of a Hugging Face data set.", metavar="NAME"),
    _row("--split", str, FORMS, "Split of a Hugging Face data set.", metavar="NAME", default="train"),
    _row("--tokenizer", str, FORMS | FILE, "gpt2, bytes, or a model's folder or hub name.", default="gpt2"),
    _row("--markers", Choice(["token", "text"]), FORMS, "Whether a special token in the text, such as "
         "<|endoftext|>, becomes that token or stays plain text.", default="token"),
    _row("--chat-template", Choice(["tokenizer", "chatml", "zephyr", "none"]), FORMS, "Format chats with "
         "this template. Every token is then learned, unless you add --task chat. none is for dpo and orpo "
         "data that is already formatted."),
    _row("--date", str, FORMS, "The date to give a chat template that writes one.  [default: today]",
         metavar="YYYY-MM-DD",
         callback=values.iso_date),
]
_GROUPS["Columns"] = [
    _row("--column", TEXT, FORMS, "Column of the text or messages.  [default: text]", metavar="NAME"),
    _row("--template", TEXT, FORMS, r"Builds each text from columns, as in '{prompt}\n{solution}'."),
    _column("first", "Column of a pair's first text", "sentence1, anchor, query"),
    _column("second", "Column of a pair's second text", "sentence2, positive, answer"),
    _column("score", "Column of the score, for pair-score", "score, similarity, label"),
    _column("negative", "Column of hard negatives for --task pair, or '' for none", "negative, negative_1"),
    _column("prompt", "Column of the prompt, for dpo and orpo", "prompt, question, messages"),
    _column("chosen", "Column of the better reply", "chosen, chosen_response"),
    _column("rejected", "Column of the worse reply", "rejected, rejected_response"),
]
_GROUPS["Output"] = [
    _row("-n --checkpoint-every", INT, FLAG, "Steps between checkpoints."),
    _row("--export", Choice(["model", "adapter"]), NONE,
         "At the end, also save a Hugging Face model or a PEFT adapter in the run folder."),
    _row("--tensorboard/--no-tensorboard", bool, NONE, "Also log to tensorboard/ in the run folder."),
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
