"""The frames in which memory is known to run out, each with its cure.

To teach ``explain`` a library, add a row to ``SITES``. The first row that matches any frame wins,
so a narrow row goes before a wide one: loading a checkpoint runs code of optimizers, for example.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from lightning_memguard.diagnosis.tracebacks import Frame

# An "operator" is part of a step. Only a "lightning_step" can be retried by MemGuard.
StepActivity = Literal["operator", "step", "lightning_step"]
OtherActivity = Literal["update", "weights", "load", "save", "hook", "sampler", "worker", "other"]


class KnownSite(NamedTuple):
    """``frames`` lists ``path's end:function's start|another``. ``*`` is any part of a path."""

    where: str  # It follows "It was raised".
    frames: str
    cure: str
    host_cure: str | None = None
    activity: StepActivity | OtherActivity = "other"
    runs_model: bool = False  # Then the model's errors are not this site's.
    outranks: tuple[str, ...] = ()  # The causes that it brings about, so that its cure still leads.

    def advice(self, *, on_host: bool) -> str:
        return (on_host and self.host_cure) or self.cure


SITES = (
    KnownSite(
        "while FSDP gathered the whole model on each device",
        "/fsdp/_state_dict_utils.py:_full_pre_state_dict|_full_post_state_dict "
        "/fsdp/_optim_utils.py:_optim_state_dict _state_dict_utils.py:_gather_state_dict",
        'FSDPStrategy(state_dict_type="sharded")  # saves each shard where it is; for one file, '
        "use FullStateDictConfig(offload_to_cpu=True, rank0_only=True)",
        outranks=("fragmentation",),
    ),
    KnownSite(
        "while a pretrained model was loaded",
        ":from_pretrained /accelerate/big_modeling.py:dispatch_model|load_checkpoint",
        'from_pretrained(..., torch_dtype=torch.bfloat16)  # or quantize, or use device_map="auto"',
        "from_pretrained(..., torch_dtype=torch.bfloat16)  # each rank reads its own copy into RAM",
        activity="load",
    ),
    KnownSite(
        "while a checkpoint was loaded",
        "/serialization.py:load|_load|_legacy_load|default_restore_location "
        "/safetensors/torch.py:load_file :load_from_checkpoint|load_checkpoint|load_state_dict",
        'torch.load(path, map_location="cpu")  # or every rank puts it on the GPU that saved it, '
        "beside the model; delete it after load_state_dict",
        "torch.load(path, mmap=True)  # or each rank reads all of it; delete it after use",
        activity="load",
        outranks=("other_process", "fragmentation", "unknown"),
    ),
    KnownSite(
        "while a checkpoint was saved",
        "/serialization.py:save|_save|_legacy_save "
        ":save_checkpoint|dump_checkpoint|_atomic_save|save_pretrained",
        "ModelCheckpoint(save_weights_only=True)  # copies no optimizer state, so it cannot resume",
        activity="save",
    ),
    KnownSite(
        "while CUDA started",
        "/cuda/*.py:_lazy_init|set_device|mem_get_info",
        "nvidia-smi  # the GPU was too full for a new process; see who else is on it",
    ),
    KnownSite(
        "while FSDP sharded the model",
        "/fsdp/_init_utils.py: /_fsdp_init.py: /fully_sharded_data_parallel.py:__init__",
        "FSDPStrategy(auto_wrap_policy={Block})  # each unit is put on the device whole before it "
        "is sharded, so wrap each block; create the layers in configure_model()",
    ),
    KnownSite(
        "while DeepSpeed set up the model and the optimizer",
        "/deepspeed/__init__.py:initialize :_configure_zero|initialize_optimizer_states",
        'Trainer(strategy="deepspeed_stage_3_offload")  # build the model in deepspeed.zero.Init()',
        "Use ZeRO without offloading, or offload to NVMe: the state does not fit in host memory.",
    ),
    KnownSite(
        "while DDP was set up",
        "/parallel/distributed.py:__init__|_ddp_init_helper",
        'Trainer(strategy="fsdp")  # DDP keeps all weights and gradient buckets on each device',
    ),
    KnownSite(
        "while the weights were moved or converted",
        "/modules/module.py:_apply|convert :model_to_device|_move_model_to_device",
        "model.to(torch.bfloat16)  # before the move, or quantize; this changes the numbers",
        "Create or load the model in the dtype that it needs: converting copies it.",
        activity="weights",
    ),
    KnownSite(
        "while a sampler listed its indices",
        "/data/sampler.py:__iter__ /data/distributed.py:__iter__",
        "RandomSampler(dataset, replacement=True)  # or shuffle shards of the data: shuffle=True "
        "and DistributedSampler make a Python list of every index",
        activity="sampler",
    ),
    KnownSite(
        "while a worker process was started or sent its result",
        "/multiprocessing/popen_*.py: /multiprocessing/queues.py:_feed",
        "DataLoader(..., num_workers=0)  # or just fewer: each worker copies the dataset",
    ),
    KnownSite(
        "in a DataLoader worker",
        "/_utils/worker.py:_worker_loop /dataloader.py:_process_data",
        "Keep the dataset on the host: each worker that uses the GPU takes a context of its own.",
        "Lower num_workers or prefetch_factor, and look for one huge sample.",
        activity="worker",
    ),
    KnownSite(
        "while a batch was loaded",
        "/_utils/fetch.py:fetch /dataloader.py:_next_data",
        "Keep the dataset's tensors on the host, and move one batch at a time.",
        "Look for one huge sample, or for a dataset that keeps what it has read.",
    ),
    KnownSite(
        "in a batch's transfer to the device",
        ":batch_to_device|transfer_batch_to_device",
        "Override transfer_batch_to_device, and move only the fields that the step reads.",
    ),
    KnownSite(
        "while Hugging Face's Trainer joined the predictions of all batches",
        "/trainer_pt_utils.py:nested_concat|torch_pad_and|numpy_pad_and|distributed_concat",
        "TrainingArguments(eval_accumulation_steps=1)  # moves them to the host; reduce the "
        "logits first with Trainer(preprocess_logits_for_metrics=...)",
        "Trainer(preprocess_logits_for_metrics=...)  # keep the argmax, and not all logits",
        outranks=("fragmentation",),
    ),
    KnownSite(
        "while the outputs of sliding windows were stitched together",
        ":sliding_window_inference",
        'sliding_window_inference(..., device="cpu", sw_device="cuda")  # stitches on the host',
        "Run the sliding windows on a part of the volume at a time: its whole output is kept.",
        runs_model=True,
        outranks=("fragmentation",),
    ),
    KnownSite(
        "while the model ran on sliding windows",
        ":sliding_window_inference",
        "sliding_window_inference(..., sw_batch_size=1)  # or a smaller roi_size",
    ),
    KnownSite(
        "while a metric was computed",
        "/torchmetrics/*.py:compute|_sync_dist",
        "Use a metric that keeps counts, such as AUROC(thresholds=200), or compute_on_cpu=True.",
        "Use a metric that keeps counts, such as AUROC(thresholds=200), or give it only a sample.",
        activity="hook",
    ),
    KnownSite(
        "while tensors were gathered from all ranks",
        ":all_gather|_all_gather_ddp|gather_all_tensors",
        "Gather less, or in pieces: all_gather puts every rank's tensor on each rank.",
    ),
    KnownSite(
        "in a hook at the end of an epoch",
        ":(on_)?(train|training|validation|test|predict)_epoch_end",
        "If the hook joins the epoch's outputs, keep a running result in each step, or store "
        "output.detach().cpu(). If it runs the model, give it less at a time.",
        "If the hook joins the epoch's outputs, keep a running result in each step, or write "
        "them to files. If it runs the model, give it less at a time.",
        activity="hook",
    ),
    KnownSite(
        "in a hook outside the step",
        ":on_train_|on_validation_|on_test_|on_predict_|on_fit_|on_before_optimizer_step",
        "with torch.no_grad():  # if the hook runs the model; give it less at a time",
        activity="hook",
    ),
    KnownSite(
        "while the optimizer made its state",
        "/optim/*.py:_init_group|init_state",
        "Use an optimizer with less state (an 8-bit Adam, Adafactor, SGD), train fewer "
        "parameters, or shard them with FSDP: the state does not depend on the batch.",
        activity="update",
    ),
    KnownSite(
        "while the gradients were clipped",
        "/clip_grad.py:",
        "clip_grad_norm_(..., foreach=False)  # takes one gradient at a time",
    ),
    KnownSite(
        "in the optimizer's update",
        "/torch/optim/*.py: /bitsandbytes/optim/*.py: adam.py: adamw.py: "
        "/transformers/optimization.py:step /zero/stage*.py:step",
        "torch.optim.AdamW(..., fused=True)  # or foreach=False, against temporary copies of all "
        "parameters; at the first step, use an optimizer with less state, such as an 8-bit Adam",
        activity="update",
        runs_model=True,
    ),
    KnownSite(
        "while text was generated",
        "/generation/utils.py:generate /generation_utils.py:generate",
        "generate(..., max_new_tokens=..., num_beams=1)  # or fewer or shorter prompts",
    ),
    KnownSite(
        "in attention that stores its scores",
        ":eager_attention_forward",
        'from_pretrained(..., attn_implementation="sdpa")  # or shorter samples',
        activity="operator",
    ),
    KnownSite(
        "in a cross-entropy loss",
        "/functional.py:cross_entropy /loss/loss_utils.py:",
        "Compute the loss in chunks of rows or tokens: it copies the logits.",
        activity="operator",
    ),
    KnownSite(
        "in an evaluation step of Hugging Face's Trainer",
        "/trainer.py:prediction_step /trainer_seq2seq.py:prediction_step",
        "TrainingArguments(per_device_eval_batch_size=1, eval_accumulation_steps=1)",
        activity="step",
    ),
    KnownSite(
        "in a training step of Hugging Face's Trainer",
        "/transformers/trainer.py:training_step|compute_loss",
        "TrainingArguments(gradient_checkpointing=True)  # or halve per_device_train_batch_size "
        "and double gradient_accumulation_steps",
        activity="step",
    ),
    KnownSite(
        "in an evaluation step",
        ":validation_step|predict_step /strategies/*.py:test_step",
        "Lower the batch_size of that step's DataLoader, and keep none of its outputs.",
        activity="lightning_step",
    ),
    KnownSite(
        "in a training step",
        ":training_step /optimization/*.py:closure /core/module.py:backward",
        "Trainer(accumulate_grad_batches=2)  # with half the batch_size",
        activity="lightning_step",
    ),
    KnownSite(
        "in a backward pass",
        "tensor.py:backward /autograd/*.py:backward|grad|_engine_run_backward",
        "Halve the batch size and accumulate gradients, or use torch.utils.checkpoint.",
        activity="step",
    ),
    KnownSite(
        "in a forward pass",
        "/module.py:_call_impl /torchinductor_*.py:call :forward",
        "Use a smaller batch or smaller inputs, under torch.no_grad() if it is not training.",
        activity="step",
    ),
)
_MODEL = "/module.py:_call_impl /_tensor.py:backward /optimization/*.py:closure :training_step"


def sites_of(frames: Sequence[Frame]) -> list[KnownSite]:
    """The rows that match a traceback, the best first."""
    model = max(_find(_MODEL, frames), default=-1)
    outside_model = frames[model + 1 :]
    return [s for s in SITES if _find(s.frames, outside_model if s.runs_model else frames)]


def failing_function(frames: Sequence[Frame]) -> str:
    """The innermost function outside torch and NumPy, if there is one."""
    inside = _find("-packages/torch/*.py: -packages/numpy/*.py:", frames)
    return frames[max(set(range(len(frames))) - set(inside), default=-1)].function


def _find(known: str, frames: Sequence[Frame]) -> list[int]:
    return [index for index, frame in enumerate(frames) if _pattern(known).search(frame.call)]


@cache
def _pattern(known: str) -> re.Pattern[str]:
    """In a log a Windows path has lost its backslashes, and each letter that made an escape."""
    patterns = []
    for path, functions in (each.split(":") for each in known.split()):
        path = re.sub("/([nrt])", r"/\1?", re.escape(path)).replace("/", r"[/\\]?")
        patterns.append(path.replace(r"\*", r"[\w/\\]{0,60}") + f"\n({functions})")
    return re.compile("|".join(patterns))
