"""Times an epoch of sentence-transformers' trainer with CoSENT, on all weights, and with mean pooling."""

import argparse
import json
import tempfile
from pathlib import Path

import datasets
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from dev.bench_torch import emit, end, milliseconds, start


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
        trainer = SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=CoSENTLoss(model))
        before = milliseconds(options.device)
        trainer.train()
        emit("step", ms=milliseconds(options.device) - before)
    end(options.device)


if __name__ == "__main__":
    main()
