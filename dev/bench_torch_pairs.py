"""Times an epoch of sentence-transformers' trainer with CoSENT, on all weights, and with mean pooling."""

import argparse
import json
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from dev.bench_torch import emit, end, milliseconds, start


class EpochTimer(transformers.TrainerCallback):
    """Leaves out what train() does around the epoch, such as gathering facts for a model card."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.began = device, 0.0

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.began = milliseconds(self.device)

    def on_epoch_end(self, *_: object, **__: object) -> None:
        emit("step", ms=milliseconds(self.device) - self.began)


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench_torch_pairs", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    options = start(parser)

    # Plain text, as a chat template would give it more tokens than we have.
    plain = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    body = Transformer(
        options.model,
        model_kwargs={"dtype": "float32"},
        modality_config=plain,
        module_output_name="token_embeddings",
    )
    body.processor.pad_token = body.processor.pad_token or body.processor.eos_token
    modules = [body, Pooling(body.get_embedding_dimension(), "mean")]
    model = SentenceTransformer(modules=modules, device=str(options.device))
    pairs = datasets.Dataset.from_list(list(map(json.loads, options.pairs.read_text("utf-8").splitlines())))
    with tempfile.TemporaryDirectory() as folder:
        settings = SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=options.batch_size,
            use_cpu=options.device.type == "cpu",
            bf16=options.precision == "bf16",
            save_strategy="no",
            report_to="none",
        )
        loss, timer = CoSENTLoss(model), EpochTimer(options.device)
        SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=loss, callbacks=[timer]).train()
    end(options.device)


if __name__ == "__main__":
    main()
