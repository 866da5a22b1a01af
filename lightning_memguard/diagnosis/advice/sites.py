"""The remedies that follow from where memory ran out, best first."""

from lightning_memguard.diagnosis.tracebacks import Site

# What the program was doing, to follow "It was raised".
PLACES: dict[Site, str] = {
    "load": "while a checkpoint was loaded",
    "save": "while a checkpoint was saved",
    "weights": "while the weights were moved or converted",
    "loader": "while a batch was loaded",
    "transfer": "while a batch was moved to the device",
    "collective": "in a collective",
    "epoch_end": "in a hook at the end of an epoch",
    "hook": "in a hook outside the step",
    "optimizer": "in the optimizer's update",
    "loss": "in the loss",
}

_ANYWHERE: dict[Site, tuple[str, ...]] = {
    "save": (
        "ModelCheckpoint(save_weights_only=True)  # saving copies the weights and the optimizer's "
        "state, and a smaller batch will not help; such a checkpoint cannot resume a run",
        "Keep large objects out of save_hyperparameters() and on_save_checkpoint.",
    ),
    "loader": (
        "DataLoader(..., batch_size=...)  # halve it, or look for one huge sample: the dataset or "
        "collate_fn failed, before any step",
    ),
    "transfer": (
        "Trainer(accumulate_grad_batches=2)  # with half the batch_size: the batch itself found "
        "no room; move only the fields that the step reads",
    ),
    "collective": (
        "Gather less: all_gather puts every rank's tensor on each rank. Reduce it first, gather "
        "it in chunks, or write a file on each rank.",
    ),
    "epoch_end": (
        "metric.update(preds, target)  # keep running sums in each step: the epoch's outputs are "
        "joined here, and a smaller batch will not help",
    ),
    "hook": ("with torch.no_grad():  # around a hook that runs the model; give it less at a time",),
    "optimizer": (
        "torch.optim.AdamW(..., fused=True)  # or foreach=False: the update failed, and by "
        "default it can take a temporary copy of all parameters; a smaller batch will not help",
        "torch.optim.SGD(...)  # or an 8-bit Adam: Adam's state is twice the model's size",
    ),
    "loss": (
        "Compute the loss in chunks of rows or tokens: it copies its input, and a language "
        "model's logits are batch x length x vocabulary.",
    ),
}
_ON_DEVICE: dict[Site, tuple[str, ...]] = {
    "load": (
        'torch.load(path, map_location="cpu")  # or its tensors land on the GPU that saved them, '
        "beside the model's own",
        "del checkpoint  # after load_state_dict, so that this second copy is freed",
    ),
    "weights": (
        "model.to(torch.bfloat16)  # before the move, or quantize: the weights themselves do not "
        "fit, and a smaller batch will not help; changes the numbers",
    ),
    "loader": ("Keep the dataset's tensors on the host: Lightning moves each batch.",),
    "epoch_end": ("outputs.append(preds.detach().cpu())  # or a metric's compute_on_cpu=True",),
}
_ON_HOST: dict[Site, tuple[str, ...]] = {
    "load": (
        "torch.load(path, mmap=True)  # maps the file; otherwise each rank reads all of it",
        "del checkpoint  # after load_state_dict, so that this second copy is freed",
    ),
    "weights": ("Create or load the model in the dtype that it needs: converting copies it.",),
    "epoch_end": ("Write each batch's predictions to a file, as BasePredictionWriter does.",),
}


def advise_for_site(site: Site | None, *, on_host: bool) -> tuple[str, ...]:
    """Empty where the site is a step itself, or unknown."""
    if site is None:
        return ()
    return _ANYWHERE.get(site, ()) + (_ON_HOST if on_host else _ON_DEVICE).get(site, ())
