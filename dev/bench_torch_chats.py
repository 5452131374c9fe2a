"""Times an epoch of TRL's SFTTrainer with LoRA. All but the device and the precision are its defaults."""

import argparse
import json
import tempfile
from pathlib import Path

import datasets
import peft
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from dev.bench_torch import emit, end, lora_config, milliseconds, start


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench_torch_chats", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--chats", type=Path, required=True)
    parser.add_argument("--lora", type=int, required=True)
    parser.add_argument("--packing", action="store_true")
    options = start(parser)

    chats = datasets.Dataset.from_list(list(map(json.loads, options.chats.read_text("utf-8").splitlines())))
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            num_train_epochs=1,
            packing=options.packing,
            use_cpu=options.device.type == "cpu",
            bf16=options.precision == "bf16",
            save_strategy="no",
            report_to="none",
        )
        adapters = peft.LoraConfig(**lora_config(options.lora))
        trainer = SFTTrainer(options.model, settings, train_dataset=chats, peft_config=adapters)
        before = milliseconds(options.device)
        trainer.train()
        emit("step", ms=milliseconds(options.device) - before)
    end(options.device)


if __name__ == "__main__":
    main()
