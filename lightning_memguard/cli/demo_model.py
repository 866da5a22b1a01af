"""The demo's models and batches. They know nothing of MemGuard."""

import random
from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import override

STEPS, ROWS = 12, 16
_LONG_STEPS = (7, 10)
_USUAL_CHARACTERS, _MOST_CHARACTERS = 96, 768
_PADDING, _ALPHABET, _WIDTH = 0, 128, 64
_CONTEXT, _DEPTH = 4, 16
_TABLE_ROWS = 120_011


def paragraphs(shortest: int, longest: int) -> list[str]:
    """Real text of uneven length that comes with Python: the prose of its help topics."""
    found = (
        " ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n")
    )
    prose = (text for text in found if text[:1].isupper() and text.endswith("."))
    return [text for text in dict.fromkeys(prose) if shortest <= len(text) <= longest]


def make_batches() -> list[Tensor]:
    """Padded paragraphs, as ASCII codes. Two batches hold a long one."""
    shuffler = random.Random(0)
    texts = shuffler.choices(paragraphs(20, _USUAL_CHARACTERS), k=STEPS * ROWS)
    longest = sorted(paragraphs(20, _MOST_CHARACTERS), key=len)
    for step in _LONG_STEPS:
        texts[step * ROWS + shuffler.randrange(ROWS)] = longest.pop()
    rows = [torch.tensor(list(text.encode("ascii", "replace"))) for text in texts]
    return [
        pad_sequence(rows[start : start + ROWS], batch_first=True, padding_value=_PADDING)
        for start in range(0, len(rows), ROWS)
    ]


class NextCharacter(LightningModule):
    """Trains a ``forward`` that gives the logits of each character's successor."""

    @override
    def training_step(self, batch: Tensor) -> Tensor:
        logits, targets = self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
        loss = nn.functional.cross_entropy(logits, targets, ignore_index=_PADDING)
        self.log("loss", loss)
        return loss

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class Transformer(NextCharacter):
    """Its rows are independent, so micro-batches give the whole batch's gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(_ALPHABET, _WIDTH)
        self.positions = nn.Embedding(_MOST_CHARACTERS, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 4 * _WIDTH, 0.0, "gelu", batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(_WIDTH, _ALPHABET)

    @override
    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        hidden = self.characters(text) + self.positions.weight[:length]
        future = hidden.new_full((length, length), -torch.inf).triu(1)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


class BatchNormMlp(NextCharacter):
    """Reads the last few characters. Micro-batches would change BatchNorm's statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(_ALPHABET, _WIDTH // _CONTEXT)
        self.layers = nn.Sequential()
        for _ in range(_DEPTH):
            self.layers += nn.Sequential(
                nn.Linear(_WIDTH, _WIDTH, bias=False), nn.BatchNorm1d(_WIDTH), nn.ReLU()
            )
        self.head = nn.Linear(_WIDTH, _ALPHABET)

    @override
    def forward(self, text: Tensor) -> Tensor:
        hidden = self.layers(self.characters(_contexts(text)).reshape(-1, _WIDTH))
        logits: Tensor = self.head(hidden.view(*text.shape, _WIDTH))
        return logits


class ContextTable(NextCharacter):
    """Looks up the last few characters in 59 MiB of weights. AdamW's state is twice that."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(_TABLE_ROWS, _WIDTH)
        self.head = nn.Linear(_WIDTH, _ALPHABET)

    @override
    def forward(self, text: Tensor) -> Tensor:
        digits = _ALPHABET ** torch.arange(_CONTEXT, device=text.device)
        logits: Tensor = self.head(self.table((_contexts(text) * digits).sum(-1) % _TABLE_ROWS))
        return logits


def _contexts(text: Tensor) -> Tensor:
    return nn.functional.pad(text, (_CONTEXT - 1, 0)).unfold(1, _CONTEXT, 1)
