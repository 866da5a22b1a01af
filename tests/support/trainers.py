"""A real Trainer that writes and prints nothing unless a test asks for it."""

import lightning.pytorch as pl

from tests.support import mock_cuda


def quiet_trainer(*callbacks, namespace=pl, **options):
    defaults = {
        "accelerator": "cuda" if mock_cuda.is_loaded() else "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return namespace.Trainer(callbacks=list(callbacks), **{**defaults, **options})
