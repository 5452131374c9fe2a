"""The trainer that a run uses, and its command line."""

import shutil
from pathlib import Path

from llmhip import _build
from llmhip._base.errors import UserError
from llmhip._formats.tokenizer import DATA_TOKENIZER
from llmhip._settings import Settings, stages, trainer_flags
from llmhip._tasks import task_of
from llmhip._tokenizers.embedders import pooling_flags
from llmhip._tokenizers.encoder import Encoder
from llmhip._train import data, logs, start
from llmhip._train.folder import RunFolder
from llmhip._trainer import as_glob, ask


def find_trainer(settings: Settings) -> Path:
    """Also has it check its flags, which is better done before an hour of tokenizing."""
    if settings.get("tensorboard"):
        logs.require_tensorboard()
    device = settings.get("device", "auto")
    if settings.get("gpus", 1) > 1:
        if device.startswith("gpu:"):
            raise UserError(
                "--gpus cannot go with --device gpu:N. To choose its GPUs, set HIP_VISIBLE_DEVICES.", 2
            )
        if _build.means_cpu(device) and not shutil.which("mpirun"):
            raise UserError(
                "with no GPU, --gpus starts ranks through mpirun. Install MPI, or use --gpus 1.", 3
            )
    trainer = _build.trainer(device)
    for each in (*(stage.values for stage in stages.of(settings)), settings):
        flags = {name: each[name] for name in each if name != "lora_targets"}  # which needs the model
        ask(trainer, *trainer_flags(flags), "--help")
    return trainer


def command_for(trainer: Path, folder: RunFolder, settings: Settings) -> list[str]:
    settings = dict(settings)
    shards = as_glob(folder.data)
    command = [str(trainer), *start.model_flags(settings["init"], folder), "-i", f"{shards}/train_*.bin"]
    command += ["--tokenizer", str(folder.data / DATA_TOKENIZER), "-o", str(folder.path), "-y", "1"]
    command.append("--save-masters")
    if folder.shards("val"):
        command += ["-j", f"{shards}/val_*.bin"]
    else:
        settings["val_batches"] = 0
    if _validation_chooses_the_model(folder, settings):
        command.append("--keep-best")
    if settings.get("prompt") and "prompt_tokens" not in settings:
        encoder = Encoder(folder.data_tokenizer(), settings.get("markers", "token"))
        settings["prompt_tokens"] = ",".join(map(str, encoder.encode_prompt(settings.pop("prompt"))))
    if "lora_targets" in settings:
        settings["lora_targets"] = start.trainers_targets(settings, folder)
    return [
        *command,
        *task_of(settings).flags,
        *pooling_flags(folder.data_tokenizer()),
        *trainer_flags(settings),
    ]


def _validation_chooses_the_model(folder: RunFolder, settings: Settings) -> bool:
    """The loss on held-out chats is lowest long before the model has learned what the others say."""
    if not settings.get("val_batches", 1):
        return False
    return bool(settings.get("patience")) or not data.validates_on_held_out_chats(folder)
