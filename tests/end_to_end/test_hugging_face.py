"""Hugging Face models and collators as they come, from small configs and with no network."""

from importlib.util import find_spec

import pytest
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy

from lightning_memguard.cli.demo_model import paragraphs
from tests.end_to_end.capped import Trained, assert_same, compare, needs_cap

# Only the capped processes import it, which takes seconds.
pytestmark = [needs_cap, pytest.mark.skipif(not find_spec("transformers"), reason="not installed")]

WORDS = 2000


def make_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = dict.fromkeys(["[PAD]", "[UNK]", *" ".join(paragraphs(20, 2000)).split()])
    backend = Tokenizer(models.WordLevel(dict(zip(words, range(WORDS), strict=False)), "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")


def encode(tokenizer, *, rows, batches, long):
    """Short paragraphs, but for a text of `long` words in the second batch."""
    texts = paragraphs(30, 150)[: rows * batches]
    texts[rows + rows // 2] = " ".join(paragraphs(400, 2000)[:20])
    return [tokenizer(text, truncation=True, max_length=long) for text in texts]


class LanguageModel(Trained):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, on_epoch=True, batch_size=len(batch.input_ids))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch.input_ids))

    def predict_step(self, batch):
        return self.model(batch.input_ids, attention_mask=batch.attention_mask).logits.logsumexp(2)


def language_loader(**shape):
    from transformers import DataCollatorForLanguageModeling

    tokenizer = make_tokenizer()
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return DataLoader(encode(tokenizer, **shape), batch_size=shape["rows"], collate_fn=collate)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2, **no_dropout)
    loader = language_loader(rows=15, batches=3, long=320)
    return LanguageModel(GPT2LMHeadModel(config).double()), loader, loader


def test_a_causal_language_model_trains_validates_and_predicts():
    found = compare(gpt2, headroom_mib=80)
    # The library computes its loss in float32, whatever the model's type.
    assert_same(found, tolerance=1e-6)
    assert "weighted by their" in found.said("oom_recovered")
    assert "in validation" in found.said("oom_recovered")
    assert "in prediction" in found.said("oom_recovered")


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=8,
        intermediate_size=1024,
        num_hidden_layers=12,
        num_attention_heads=2,
    )
    loader = language_loader(rows=2, batches=3, long=400)
    return LanguageModel(LlamaForCausalLM(config).double()), loader, None


def test_a_row_that_does_not_fit_uses_activation_checkpointing():
    found = compare(llama, headroom_mib=90)
    assert_same(found, tolerance=1e-6)
    assert found.kinds["recompute_enabled"] == 1


class Classifier(Trained):
    def __init__(self, model):
        super().__init__()
        self.model, self.accuracy = model, BinaryAccuracy()

    def training_step(self, batch):
        output = self.model(**batch)
        self.accuracy(output.logits.argmax(1), batch.labels)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("loss", output.loss, on_epoch=True, batch_size=len(batch.labels))
        return output.loss


def bert():
    from transformers import BertConfig, BertForSequenceClassification, DataCollatorWithPadding

    config = BertConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=1024,
        num_hidden_layers=3,
        num_attention_heads=2,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    tokenizer = make_tokenizer()
    rows = encode(tokenizer, rows=15, batches=3, long=200)
    labelled = [{**row, "label": len(row.input_ids) % 2} for row in rows]
    loader = DataLoader(labelled, batch_size=15, collate_fn=DataCollatorWithPadding(tokenizer))
    return Classifier(BertForSequenceClassification(config).double()), loader, None


def test_a_classifier_with_a_metric():
    found = compare(bert, headroom_mib=80)
    assert_same(found)
    assert "accuracy" in found.logged
