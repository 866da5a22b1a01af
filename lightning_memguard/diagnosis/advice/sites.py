"""The frames in which memory is known to run out, each with its cause and its cure.

To teach ``explain`` a library, add a row to ``SITES``. The first row that matches any frame wins,
so a narrow row goes before a wide one: loading a checkpoint runs code of optimizers, for example.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from lightning_memguard.diagnosis.tracebacks import Frame

# An "operator" is part of a step. Only a "lightning_step" can be retried by MemGuard.
Activity = Literal[
    "operator", "step", "lightning_step", "update", "weights", "load", "save", "hook", "other"
]


@dataclass(frozen=True)
class KnownSite:
    """One place where memory runs out.

    Attributes:
        where: What the program was doing, to follow "It was raised".
        frames: The ends of files' paths, each with the starts of its functions' names. ``*``
            stands for any part of a path, and an empty string for any file or function.
        cure: What to change. It starts with the line to paste, if there is one.
        host_cure: The cure when the host's memory ran out, if that is another.
        activity: The part of a run that it belongs to.
        runs_model: Whether these frames also call the model. Then the model's errors are not its.
        outranks: The causes that this site itself brings about, so that its cure still leads.
    """

    where: str
    frames: dict[str, str]
    cure: str
    host_cure: str | None = None
    activity: Activity = "other"
    runs_model: bool = False
    outranks: tuple[str, ...] = ()

    def advice(self, *, on_host: bool) -> str:
        return (on_host and self.host_cure) or self.cure


_CHECKPOINTS = (
    KnownSite(
        "while FSDP gathered the whole model on each device",
        {
            "/fsdp/_state_dict_utils.py": "_full_pre_state_dict _full_post_state_dict",
            "/fsdp/_optim_utils.py": "_optim_state_dict",
            "/distributed/_state_dict_utils.py": "_gather_state_dict",
        },
        'FSDPStrategy(state_dict_type="sharded")  # saves each shard where it is; for one file, '
        "use FullStateDictConfig(offload_to_cpu=True, rank0_only=True)",
        outranks=("fragmentation",),
    ),
    KnownSite(
        "while a pretrained model was loaded",
        {"": "from_pretrained", "/accelerate/big_modeling.py": "dispatch_model load_checkpoint"},
        "from_pretrained(..., torch_dtype=torch.bfloat16)  # or quantize, or spread it with "
        'device_map="auto" and max_memory: the weights do not fit',
        "from_pretrained(..., torch_dtype=torch.bfloat16)  # each rank reads its own copy of the "
        "weights into host memory",
        activity="load",
    ),
    KnownSite(
        "while a checkpoint was loaded",
        {
            "/serialization.py": "load _load _legacy_load default_restore_location",
            "/safetensors/torch.py": "load_file",
            "": "load_from_checkpoint load_checkpoint load_state_dict",
        },
        'torch.load(path, map_location="cpu")  # or every rank puts it on the GPU that saved it, '
        "beside the model; delete it after load_state_dict",
        "torch.load(path, mmap=True)  # or each rank reads all of it; delete it after "
        "load_state_dict",
        activity="load",
        outranks=("other_process", "fragmentation", "unknown"),
    ),
    KnownSite(
        "while a checkpoint was saved",
        {
            "/serialization.py": "save _save _legacy_save",
            "": "save_checkpoint dump_checkpoint _atomic_save save_pretrained",
        },
        "ModelCheckpoint(save_weights_only=True)  # saving copies the weights and the optimizer's "
        "state; such a checkpoint is smaller, but cannot resume a run",
        activity="save",
    ),
)

_SET_UP = (
    KnownSite(
        "while CUDA started",
        {"/cuda/*.py": "_lazy_init set_device mem_get_info"},
        "nvidia-smi  # the GPU was too full for a new process; see who else is on it",
    ),
    KnownSite(
        "while FSDP sharded the model",
        {
            "/fsdp/_init_utils.py": "",
            "/_fsdp_init.py": "",
            "/fully_sharded_data_parallel.py": "__init__",
        },
        "FSDPStrategy(auto_wrap_policy={Block})  # each unit is put on the device whole before it "
        "is sharded, so wrap each block; create the layers in configure_model()",
    ),
    KnownSite(
        "while DeepSpeed set up the model and the optimizer",
        {"/deepspeed/__init__.py": "initialize", "": "_configure_zero initialize_optimizer_states"},
        'Trainer(strategy="deepspeed_stage_3_offload")  # ZeRO 3 shards the weights too, and '
        "offloads the optimizer; create the model under deepspeed.zero.Init()",
        "Use ZeRO without offloading, or offload to NVMe: the state does not fit in host memory.",
    ),
    KnownSite(
        "while DDP was set up",
        {"/parallel/distributed.py": "__init__ _ddp_init_helper"},
        'Trainer(strategy="fsdp")  # or train fewer parameters: DDP keeps the whole model on each '
        "device, and buckets as large as its gradients",
    ),
    KnownSite(
        "while the weights were moved or converted",
        {"/modules/module.py": "_apply convert", "": "model_to_device _move_model_to_device"},
        "model.to(torch.bfloat16)  # before the move, or quantize: the weights themselves do not "
        "fit; this changes the numbers",
        "Create or load the model in the dtype that it needs: converting copies it.",
        activity="weights",
    ),
)

SAMPLER = KnownSite(
    "while a sampler listed its indices",
    {"/data/sampler.py": "__iter__", "/data/distributed.py": "__iter__"},
    "RandomSampler(dataset, replacement=True)  # or shuffle shards of the data: shuffle=True and "
    "DistributedSampler make a Python list of every index",
)
_DATA = (
    SAMPLER,
    KnownSite(
        "while a worker process was started or sent its result",
        {"/multiprocessing/popen_*.py": "", "/multiprocessing/queues.py": "_feed"},
        "DataLoader(..., num_workers=0)  # or just fewer: each worker has its own copy of the "
        "dataset and its own batches",
    ),
    KnownSite(
        "in a DataLoader worker",
        {"/_utils/worker.py": "_worker_loop", "/dataloader.py": "_process_data"},
        "Keep the dataset on the host: each worker that uses the GPU takes a context of its own.",
        "Lower num_workers or prefetch_factor, and look for one huge sample: each worker holds "
        "its own batches and copies.",
    ),
    KnownSite(
        "while a batch was loaded",
        {"/_utils/fetch.py": "fetch", "/dataloader.py": "_next_data"},
        "Keep the dataset's tensors on the host, and move one batch at a time.",
        "Look for one huge sample, or for a dataset that keeps what it has read.",
    ),
    KnownSite(
        "in a batch's transfer to the device",
        {"": "batch_to_device transfer_batch_to_device"},
        "Override transfer_batch_to_device, and move only the fields that the step reads.",
    ),
)

_RESULTS = (
    KnownSite(
        "while Hugging Face's Trainer joined the predictions of all batches",
        {"/trainer_pt_utils.py": "nested_concat torch_pad_and numpy_pad_and distributed_concat"},
        "TrainingArguments(eval_accumulation_steps=1)  # moves them to the host; reduce the "
        "logits first with Trainer(preprocess_logits_for_metrics=...)",
        "Trainer(preprocess_logits_for_metrics=...)  # keep the argmax, and not all logits",
        outranks=("fragmentation",),
    ),
    KnownSite(
        "while the outputs of sliding windows were stitched together",
        {"": "sliding_window_inference"},
        'sliding_window_inference(..., device="cpu", sw_device="cuda")  # keeps the output of '
        "the whole volume on the host",
        "Run the sliding windows on a part of the volume at a time: its whole output is kept.",
        runs_model=True,
        outranks=("fragmentation",),
    ),
    KnownSite(
        "while the model ran on sliding windows",
        {"": "sliding_window_inference"},
        'sliding_window_inference(..., sw_batch_size=1, device="cpu", sw_device="cuda")  # or a '
        "smaller roi_size",
    ),
    KnownSite(
        "while a metric was computed",
        {"/torchmetrics/*.py": "compute _sync_dist"},
        "Use a metric that keeps counts, such as AUROC(thresholds=200), or pass "
        "compute_on_cpu=True: this one joins all that it was given.",
        "Use a metric that keeps counts, such as AUROC(thresholds=200), or update it with a "
        "sample: this one joins all that it was given.",
        activity="hook",
    ),
    KnownSite(
        "while tensors were gathered from all ranks",
        {"": "all_gather _all_gather_ddp gather_all_tensors"},
        "Gather less: all_gather puts every rank's tensor on each rank. Reduce it first, or "
        "gather it in pieces.",
    ),
    KnownSite(
        "in a hook at the end of an epoch",
        {
            "": "on_train_epoch_end on_validation_epoch_end on_test_epoch_end "
            "on_predict_epoch_end training_epoch_end validation_epoch_end test_epoch_end"
        },
        "If the hook joins the epoch's outputs, keep a running result in each step, or store "
        "output.detach().cpu(). If it runs the model, give it less at a time.",
        "If the hook joins the epoch's outputs, keep a running result in each step, or write "
        "them to files. If it runs the model, give it less at a time.",
        activity="hook",
    ),
    KnownSite(
        "in a hook outside the step",
        {"": "on_train_ on_validation_ on_test_ on_predict_ on_fit_ on_before_optimizer_step"},
        "with torch.no_grad():  # if the hook runs the model; give it less at a time",
        activity="hook",
    ),
)

_OPTIMIZERS = (
    KnownSite(
        "while the optimizer made its state",
        {"/optim/*.py": "_init_group init_state"},
        "Use an optimizer with less state (an 8-bit Adam, Adafactor, SGD), train fewer "
        "parameters, or shard them with FSDP: the state does not depend on the batch.",
        activity="update",
    ),
    KnownSite(
        "while the gradients were clipped",
        {"/clip_grad.py": ""},
        "clip_grad_norm_(..., foreach=False)  # takes one gradient at a time",
    ),
    KnownSite(
        "in the optimizer's update",
        {
            "/torch/optim/*.py": "",
            "/bitsandbytes/optim/*.py": "",
            "adam.py": "",
            "adamw.py": "",
            "/transformers/optimization.py": "step",
            "/zero/stage*.py": "step",
        },
        "torch.optim.AdamW(..., fused=True)  # or foreach=False, against temporary copies of all "
        "parameters; at the first step, use an optimizer with less state, such as an 8-bit Adam",
        activity="update",
        runs_model=True,
    ),
)

_PASSES = {
    "/module.py": "_call_impl",
    "/_tensor.py": "backward",
    "/optimization/*.py": "closure",
    "": "training_step",
}
_STEPS = (
    KnownSite(
        "while text was generated",
        {"/generation/utils.py": "generate", "/generation_utils.py": "generate"},
        "generate(..., max_new_tokens=..., num_beams=1)  # with fewer or shorter prompts: the "
        "cache of keys and values grows with each",
    ),
    KnownSite(
        "in attention that stores its scores",
        {"": "eager_attention_forward"},
        'from_pretrained(..., attn_implementation="sdpa")  # or shorter samples: the scores grow '
        "with the length squared",
        activity="operator",
    ),
    KnownSite(
        "in a cross-entropy loss",
        {"/functional.py": "cross_entropy", "/loss/loss_utils.py": ""},
        "Compute the loss in chunks of rows or tokens: it copies the logits, which for a language "
        "model are batch x length x vocabulary.",
        activity="operator",
    ),
    KnownSite(
        "in an evaluation step of Hugging Face's Trainer",
        {"/trainer.py": "prediction_step", "/trainer_seq2seq.py": "prediction_step"},
        "TrainingArguments(per_device_eval_batch_size=1, eval_accumulation_steps=1)  # the "
        "second keeps earlier batches' predictions off the device",
        activity="step",
    ),
    KnownSite(
        "in a training step of Hugging Face's Trainer",
        {"/transformers/trainer.py": "training_step compute_loss"},
        "TrainingArguments(gradient_checkpointing=True)  # or halve per_device_train_batch_size "
        "and double gradient_accumulation_steps",
        activity="step",
    ),
    KnownSite(
        "in an evaluation step",
        {"": "validation_step predict_step", "/strategies/*.py": "test_step"},
        "Lower the batch_size of that step's DataLoader, and keep no outputs on the device.",
        "Lower the batch_size of that step's DataLoader, and keep no outputs.",
        activity="lightning_step",
    ),
    KnownSite(
        "in a training step",
        {"": "training_step", "/optimization/*.py": "closure", "/core/module.py": "backward"},
        "Trainer(accumulate_grad_batches=2)  # with half the batch_size",
        activity="lightning_step",
    ),
    KnownSite(
        "in a backward pass",
        {"tensor.py": "backward", "/autograd/*.py": "backward grad _engine_run_backward"},
        "Halve the batch size and accumulate gradients, or use torch.utils.checkpoint.",
        activity="step",
    ),
    KnownSite(
        "in a forward pass",
        {"/module.py": "_call_impl", "/torchinductor_*.py": "call", "": "forward"},
        "Use a smaller batch or smaller inputs, under torch.no_grad() if it is not training.",
        activity="step",
    ),
)

SITES = _CHECKPOINTS + _SET_UP + _DATA + _RESULTS + _OPTIMIZERS + _STEPS


def sites_of(frames: Sequence[Frame]) -> Iterator[KnownSite]:
    """The rows that match a traceback, the best first."""
    last_pass = _last_match(_PASSES, frames)
    for site in SITES:
        if _last_match(site.frames, frames) > (last_pass if site.runs_model else -1):
            yield site


def failing_function(frames: Sequence[Frame]) -> str:
    """The innermost function outside torch and NumPy, if there is one."""
    libraries = [_path_pattern(f"-packages/{name}/*.py") for name in ("torch", "numpy")]
    outside = [f for f in frames if not any(library.search(f.file) for library in libraries)]
    return (outside or frames)[-1].function


def _last_match(known: dict[str, str], frames: Sequence[Frame]) -> int:
    """The index of the innermost frame among the known ones, or -1."""
    matches = (
        index
        for file, functions in known.items()
        for index, frame in enumerate(frames)
        if frame.wrapped_function.startswith(tuple(functions.split(" ")))
        and _path_pattern(file).search(frame.file)
    )
    return max(matches, default=-1)


@cache
def _path_pattern(ending: str) -> re.Pattern[str]:
    """In a log a Windows path has lost its backslashes, and each letter that made an escape."""
    pattern = re.escape(ending).replace(r"\*", r"[\w/]{0,60}")
    pattern = re.sub("/([nrt])", r"/\1?", pattern)
    return re.compile(re.sub(r"/(?!\])", "/?", pattern) + "$")
