"""Times an epoch of sentence-transformers' trainer with CoSENT, on all weights, and with mean pooling."""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dev.bench.peers.common import end, start
from dev.bench.peers.epochs import EpochTimer, one_epoch, read_records


class GroupedCoSENTLoss(CoSENTLoss):
    """The same loss with little padding: a batch's texts are embedded in groups of about one length."""

    def __init__(self, model: SentenceTransformer, group: int) -> None:
        super().__init__(model)
        self.group = group

    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor) -> Tensor:
        texts = [
            ids[:length]  # a mask as the index would wait for a GPU at each text
            for column in sentence_features
            for ids, length in zip(column["input_ids"], column["attention_mask"].sum(1).tolist(), strict=True)
        ]
        order = torch.tensor(list(map(len, texts))).argsort()
        embeddings = torch.cat(
            [self._embed([texts[i] for i in group]) for group in torch.split(order, self.group)]
        )
        return self.compute_loss_from_embeddings(list(embeddings[order.argsort()].chunk(2)), labels)

    def _embed(self, texts: list[Tensor]) -> Tensor:
        ids, mask = (pad_sequence(rows, True) for rows in (texts, list(map(torch.ones_like, texts))))
        embeddings: Tensor = self.model({"input_ids": ids, "attention_mask": mask})["sentence_embedding"]
        return embeddings


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench.peers.pairs", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--group", type=int, default=8, help="texts in a forward pass")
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
    body.processor.padding_side = "right"
    modules = [body, Pooling(body.get_embedding_dimension(), "mean")]
    model = SentenceTransformer(modules=modules, device=str(options.device))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # as llmhip has none
    with tempfile.TemporaryDirectory() as folder:
        SentenceTransformerTrainer(
            model,
            SentenceTransformerTrainingArguments(
                folder, per_device_train_batch_size=options.batch_size, **one_epoch(options)
            ),
            train_dataset=read_records(options.pairs),
            loss=GroupedCoSENTLoss(model, options.group),
            callbacks=[EpochTimer(options.device)],
        ).train()
    end(options.device)


if __name__ == "__main__":
    main()
