"""What MemGuard adds to a healthy run's peak host memory, over a run and one ten times as long."""

import logging
import multiprocessing
import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

STEPS = (2_000, 20_000)


def peak_mib(steps, guarded):
    """Runs in a fresh process, so that importing the package counts."""
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
    from lightning.pytorch.loggers import CSVLogger

    callbacks = []
    if guarded:
        from lightning_memguard import MemGuard

        callbacks.append(MemGuard(summary=False))
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    model = BoringModel()
    # 256 MiB that no step reads: a copy of the weights would show at once.
    model.ballast = torch.nn.Parameter(torch.ones(2**26), requires_grad=False)
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            accelerator="cpu",
            callbacks=callbacks,
            logger=CSVLogger(folder),
            max_steps=steps,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, torch.utils.data.DataLoader(RandomDataset(32, 1000)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_fresh_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_mib, *args).result()


def main():
    print("| Steps | Bare peak | Added by MemGuard |\n|---|---|---|")
    for steps in STEPS:
        bare, guarded = (in_fresh_process(steps, guarded) for guarded in (False, True))
        print(f"| {steps:,} | {bare:.0f} MiB | {guarded - bare:.1f} MiB |", flush=True)


if __name__ == "__main__":
    main()
