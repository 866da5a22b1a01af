"""Each library's frames lead to their own cure, and unknown frames to none."""

import pytest

from lightning_memguard import explain
from lightning_memguard.diagnosis.advice.sites import SITES
from tests.diagnosis.samples import SAMPLES

FULL, HOST = SAMPLES["too large"].text, SAMPLES["CPU"].text
CALL = "torch/nn/modules/module.py:_call_impl model.py:forward"
HF = "transformers/trainer.py"
WINDOWS = "a.py:validation_step monai/inferers/utils.py:sliding_window_inference"
LOAD = "a.py:resume torch/serialization.py:load torch/serialization.py:default_restore_location"
MOVE = "torch/nn/modules/module.py:_apply"
FSDP = "torch/distributed/fsdp"


def log(frames, last, slash="/"):
    calls = (frame.replace("/", slash).split(":") for frame in frames.split())
    lines = [f'  File "lib{slash}{file}", line 7, in {name}\n    x = f(x)' for file, name in calls]
    return "\n".join(["Traceback (most recent call last):", *lines, last])


@pytest.mark.parametrize("slash", ["/", "\\"])
@pytest.mark.parametrize(
    ("frames", "last", "first"),
    [
        (f"{HF}:training_step {HF}:compute_loss {CALL}", FULL, "gradient_checkpointing"),
        (f"{HF}:prediction_step {HF}:compute_loss {CALL}", FULL, "per_device_eval_batch_size"),
        (f"{HF}:evaluate transformers/trainer_pt_utils.py:nested_concat", FULL, "eval_accum"),
        (f"{HF}:training_step {CALL} llama.py:eager_attention_forward", FULL, "sdpa"),
        (f"transformers/generation/utils.py:generate {CALL}", FULL, "max_new_tokens"),
        (f"transformers/modeling_utils.py:from_pretrained {LOAD}", FULL, "from_pretrained"),
        (f"{FSDP}/_state_dict_utils.py:_full_pre_state_dict_hook", FULL, "sharded"),
        (f"{FSDP}/_init_utils.py:_move_module_to_device {MOVE}", FULL, "auto_wrap_policy"),
        ("torch/nn/parallel/distributed.py:_ddp_init_helper", FULL, "buckets"),
        (f"deepspeed/__init__.py:initialize {MOVE}", FULL, "stage_3"),
        (WINDOWS, FULL, '(..., device="cpu"'),
        (f"{WINDOWS} {CALL}", FULL, "sw_batch_size"),
        (LOAD, SAMPLES["neighbour"].text, "map_location"),
        (LOAD, SAMPLES["driver"].text, "map_location"),
        ("torch/nn/modules/module.py:convert", FULL, "bfloat16"),
        ("tmp/torchinductor_me/de/cde6.py:call", FULL, "smaller batch"),
        (MOVE, SAMPLES["neighbour"].text, "nvidia-smi"),
        (MOVE, SAMPLES["driver"].text, "nvidia-smi"),
        ("torch/cuda/__init__.py:_lazy_init", SAMPLES["driver"].text, "nvidia-smi"),
        ("a.py:train torch/_tensor.py:backward", SAMPLES["driver"].text, "Halve the batch"),
        ("torch/utils/data/_utils/worker.py:_worker_loop data.py:__getitem__", HOST, "num_workers"),
        ("multiprocessing/popen_fork.py:_launch", SAMPLES["fork"].text, "num_workers"),
        (
            "multiprocessing/queues.py:_feed",
            "_pickle.PicklingError: Can't pickle <class 'MemoryError'>: it's not the same object",
            "num_workers",
        ),
    ],
)
def test_a_known_frame_gives_its_cure_and_not_memguard(frames, last, first, slash):
    advice = explain(log(frames, last, slash)).advice
    assert first in advice[0]
    assert "MemGuard" not in "".join(advice)


@pytest.mark.parametrize("last", [FULL, HOST])
def test_an_unknown_function_is_named_and_nothing_is_guessed(last):
    found = explain(log("a.py:main boxes.py:box_iou site-packages/torch/functional.py:cdist", last))
    assert found.summary.endswith("It was raised in box_iou.")
    assert found.advice[0].startswith("Look at what box_iou allocates")
    assert not any(word in str(found) for word in ("batch", "worker", "MemGuard"))


def test_no_cure_is_taken_for_an_error_when_the_log_is_read_again():
    for site in SITES:
        assert explain(f"{site.where} {site.cure} {site.host_cure}") is None
