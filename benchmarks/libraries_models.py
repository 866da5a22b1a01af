"""The models of `libraries.py`, each trained as its library's users would.

Each function takes the Trainer's callbacks. It sets what the library requires, the length of the
run and the batch size, and leaves the rest at the library's defaults. Batches are large enough for
a step to dwarf Python's own allocations, which count against the cap too. Imports are local, so
that one library can be run without the others.
"""

from functools import partial

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

STEPS = 6
SHORT_RUN = {"accelerator": "cpu", "max_epochs": 1, "limit_train_batches": STEPS}
HORIZON, CONTEXT = 6, 24


class Wrapper(pl.LightningModule):
    """For the libraries whose models are plain modules."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(p for p in self.parameters() if p.requires_grad)


def graph(nodes, labels):
    from torch_geometric.data import Data

    edges = torch.randint(nodes, (2, 4 * nodes))
    return Data(x=torch.randn(nodes, 16), edge_index=edges, y=torch.randint(4, (labels,)))


def geometric_gin(callbacks):
    from torch_geometric.data.lightning import LightningDataset
    from torch_geometric.nn import GIN, global_mean_pool

    def loss(model, batch):
        return cross_entropy(
            global_mean_pool(model(batch.x, batch.edge_index), batch.batch), batch.y
        )

    graphs = [graph(nodes, 1) for nodes in torch.randint(20, 60, (512 * STEPS,)).tolist()]
    trainer = pl.Trainer(callbacks=callbacks, **SHORT_RUN)
    trainer.fit(Wrapper(GIN(16, 128, 4, 4), loss), LightningDataset(graphs, batch_size=512))


def geometric_gcn(callbacks):
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCN

    def loss(model, batch):
        return cross_entropy(model(batch.x, batch.edge_index), batch.y)

    loader = DataLoader([graph(20_000, 20_000)] * STEPS)
    pl.Trainer(callbacks=callbacks, **SHORT_RUN).fit(Wrapper(GCN(16, 64, 4, 4), loss), loader)


def series(count=160, days=120):
    """Noisy weekly waves, in long format."""
    time = np.tile(np.arange(days), count)
    level = np.repeat(np.random.uniform(5, 20, count), days)
    wave = 1 + 0.3 * np.sin(2 * np.pi * time / 7) + 0.05 * np.random.randn(count * days)
    return pd.DataFrame(
        {
            "unique_id": np.repeat([f"s{number}" for number in range(count)], days),
            "time": time,
            "ds": pd.Timestamp("2020-01-01") + pd.to_timedelta(time, unit="D"),
            "y": (level * wave).astype("float32"),
        }
    )


def forecasting(name, batch_size, callbacks):
    import pytorch_forecasting

    data = pytorch_forecasting.TimeSeriesDataSet(
        series(count=320),
        time_idx="time",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=CONTEXT,
        min_encoder_length=CONTEXT // 2,
        max_prediction_length=HORIZON,
        static_categoricals=["unique_id"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["y"],
    )
    model = getattr(pytorch_forecasting, name).from_dataset(data)
    trainer = pl.Trainer(callbacks=callbacks, limit_val_batches=1, **SHORT_RUN)
    trainer.fit(model, *(data.to_dataloader(train, batch_size) for train in (True, False)))


def gluonts(name, horizon, callbacks):
    from gluonts import torch as estimators
    from gluonts.dataset.pandas import PandasDataset

    data = PandasDataset.from_long_dataframe(
        series().drop(columns="time"), item_id="unique_id", timestamp="ds", target="y", freq="D"
    )
    options = {"callbacks": callbacks, **SHORT_RUN}
    getattr(estimators, f"{name}Estimator")(
        freq="D", prediction_length=horizon, batch_size=256, trainer_kwargs=options
    ).train(data)


def neuralforecast(name, windows, callbacks):
    from neuralforecast import NeuralForecast, models

    model = getattr(models, name)(
        h=HORIZON,
        input_size=CONTEXT,
        windows_batch_size=windows,
        max_steps=STEPS,
        accelerator="cpu",
        callbacks=callbacks,
    )
    NeuralForecast([model], freq="D").fit(series().drop(columns="time"), val_size=HORIZON)


def tabular(name, batch_size, callbacks):
    from pytorch_tabular import TabularModel, config, models

    # A fifth of the rows is held out for validation.
    rows, numbers = batch_size * STEPS * 5 // 4, [f"x{number}" for number in range(12)]
    frame = pd.DataFrame(np.random.randn(rows, len(numbers)), columns=numbers)
    frame["kind"] = np.random.choice(list("abcde"), rows)
    frame["label"] = (frame["x0"] + frame["x1"] > 0).astype(int)
    TabularModel(
        data_config=config.DataConfig(["label"], numbers, ["kind"]),
        model_config=getattr(models, f"{name}Config")(task="classification"),
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(accelerator="cpu", max_epochs=1, batch_size=batch_size),
    ).fit(frame, callbacks=callbacks)


def peft_llama(callbacks):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, intermediate_size=512, **sizes))
    fit_lora(model, 256, callbacks)


def peft_distilgpt2(callbacks):
    from transformers import AutoModelForCausalLM

    fit_lora(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), 16, callbacks)


def fit_lora(model, tokens, callbacks):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    ids = torch.randint(256, (8 * STEPS, tokens))
    masks = torch.arange(tokens) < torch.randint(tokens // 4, tokens + 1, (len(ids), 1))
    rows = [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)}
        for row, mask in zip(ids, masks, strict=True)
    ]
    module = Wrapper(model, lambda model, batch: model(**batch).loss)
    # Lightning builds a checkpoint in host memory, and the frozen weights dwarf the step.
    trainer = pl.Trainer(callbacks=callbacks, enable_checkpointing=False, **SHORT_RUN)
    trainer.fit(module, DataLoader(rows, batch_size=8))


MODELS = {
    "PyTorch Geometric GIN": geometric_gin,
    "PyTorch Geometric GCN, one graph": geometric_gcn,
    "pytorch-forecasting TFT": partial(forecasting, "TemporalFusionTransformer", 512),
    "pytorch-forecasting DeepAR": partial(forecasting, "DeepAR", 4096),
    "GluonTS DeepAR": partial(gluonts, "DeepAR", 48),
    "GluonTS TFT": partial(gluonts, "TemporalFusionTransformer", CONTEXT),
    "NeuralForecast NHITS": partial(neuralforecast, "NHITS", 2048),
    "NeuralForecast LSTM": partial(neuralforecast, "LSTM", 256),
    "pytorch-tabular FT-Transformer": partial(tabular, "FTTransformer", 256),
    "pytorch-tabular GANDALF": partial(tabular, "GANDALF", 16_384),
    "peft LoRA, Llama": peft_llama,
    "peft LoRA, distilgpt2": peft_distilgpt2,
}
# By the start of a model's name: what to import once, not in each run's process.
IMPORTS = {
    "PyTorch Geometric": ["torch_geometric"],
    "pytorch-forecasting": ["pytorch_forecasting"],
    "GluonTS": ["gluonts.torch"],
    "NeuralForecast": ["neuralforecast"],
    "pytorch-tabular": ["pytorch_tabular"],
    "peft": ["peft", "transformers.models.llama.modeling_llama"],
}
