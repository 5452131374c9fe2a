"""Times an epoch of TRL's DPOTrainer with LoRA, the reference's scores included. It cannot pack pairs."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import peft
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer

from dev.bench.peers.common import dtype_of, emit, end, lora_config, milliseconds, start
from dev.bench.peers.epochs import EpochTimer, one_epoch, read_records


class TimedTrainer(DPOTrainer):
    def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Any:
        """It comes before the epoch."""
        began = milliseconds(self.args.device)
        scored = super()._precompute_ref_logps(*arguments, **options)
        emit("reference", ms=milliseconds(self.args.device) - began)
        return scored


def with_length(pair: dict[str, Any]) -> dict[str, int]:
    """To group by, so that there is little padding."""
    prompt, *replies = (len(pair[key][0]["content"]) for key in ("prompt", "chosen", "rejected"))
    return {"length": prompt + max(replies)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench.peers.preferences", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--lora", type=int, required=True)
    parser.add_argument("--step", type=int, required=True, help="its pairs")
    parser.add_argument("--at-once", type=int, required=True, help="the pairs of a micro-batch")
    parser.add_argument("--precompute", action="store_true", help="the reference's scores")
    options = start(parser)

    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = TimedTrainer(
            options.model,
            args=DPOConfig(
                folder,
                model_init_kwargs={"dtype": dtype_of(options)},  # or autocast converts the base in every step
                per_device_train_batch_size=options.at_once,
                gradient_accumulation_steps=options.step // options.at_once,
                precompute_ref_log_probs=options.precompute,
                train_sampling_strategy="group_by_length",
                remove_unused_columns=False,
                pad_to_multiple_of=None,
                **one_epoch(options),
            ),
            train_dataset=read_records(options.pairs).map(with_length).sort("length"),
            peft_config=peft.LoraConfig(**lora_config(options.lora)),
            callbacks=[EpochTimer(options.device)],
        )
        trainer.model.to(dtype_of(options))  # adapters in fp32 would have every input converted
        trainer.train()
    end(options.device)


if __name__ == "__main__":
    main()
