"""The model of torch's CUDA allocator, and `preflight`'s answers on the real one."""

import gc
import random

import pytest
import torch
from torch import nn

from lightning_memguard import preflight
from lightning_memguard.forecast import api
from lightning_memguard.forecast.capacity import _CachingAllocator
from lightning_memguard.units import MIB
from tests.forecast.models import LanguageModel, Mlp, peak_of_a_fit
from tests.support import mock_cuda
from tests.support.isolation import run_on_mock_cuda
from tests.support.trainers import quiet_trainer

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")]


def first_failures(seed):
    """Which of the same random allocations fails first, in torch's allocator and in its model."""
    rng, model, live, failed = random.Random(seed), _CachingAllocator(100 * MIB), [], {}
    with mock_cuda.headroom(100 * MIB):
        for index in range(10_000):
            if live and rng.random() < 0.4:
                model.free(live.pop(rng.randrange(len(live)))[1])
            size = int(2 ** rng.uniform(8, 24.5))
            if (address := model.allocate(size)) is None:
                failed["model"] = index
            try:
                live.append((torch.empty(size, dtype=torch.uint8, device="cuda"), address))
            except torch.OutOfMemoryError:
                failed["torch"] = index
            if failed:
                return failed


def first_failures_of(seeds):
    return [first_failures(seed) for seed in seeds]


def test_the_model_fails_where_the_allocator_does():
    for failed in run_on_mock_cuda(first_failures_of, range(10)):
        assert failed["model"] == failed["torch"]


def deep():
    model = Mlp()
    model.net.extend(each for _ in range(6) for each in (nn.Linear(64, 64), nn.GELU()))
    return model


def runs_in(total_bytes, rows):
    gc.collect()
    try:
        with mock_cuda.headroom(total_bytes):
            quiet_trainer().fit(deep(), Mlp.loader(rows, whole=True), Mlp.loader(64))
    except torch.OutOfMemoryError:
        return False
    return True


def answers_and_fits(total_bytes):
    with mock_cuda.headroom(total_bytes):
        here = preflight(quiet_trainer(), deep(), Mlp.loader(512), Mlp.loader(64))
        left_bytes = torch.cuda.memory_allocated()
    elsewhere = preflight(
        quiet_trainer(), deep(), Mlp.loader(512), Mlp.loader(64), limit=total_bytes
    )
    most = here.max_batch_size
    assert (here.limit_bytes, elsewhere.max_batch_size, left_bytes) == (total_bytes, most, 0)
    return runs_in(total_bytes, most), runs_in(total_bytes, most * 3 // 2)


@pytest.mark.parametrize("total_mib", [40, 128])
def test_the_largest_batch_size_runs_on_the_card_and_half_as_many_again_do_not(total_mib):
    assert run_on_mock_cuda(answers_and_fits, total_mib * MIB) == (True, False)


def with_tensors_that_only_just_fit():
    data = Mlp.loader(4500, whole=True)
    limit = preflight(quiet_trainer(), deep(), data).peak_bytes + MIB
    return preflight(quiet_trainer(), deep(), data, limit=limit).fits, runs_in(limit, 4500)


def test_the_gaps_in_segments_count():
    assert run_on_mock_cuda(with_tensors_that_only_just_fit) == (False, False)


def under_mixed_precision():
    options = {"precision": "16-mixed"}
    peak = peak_of_a_fit(LanguageModel(), LanguageModel.loader(32), max_epochs=3, **options)
    with mock_cuda.tensor_limit(peak // 2):
        return peak, preflight(quiet_trainer(**options), LanguageModel(), LanguageModel.loader(32))


def test_a_step_that_is_too_large_for_the_card_has_its_peak():
    peak, result = run_on_mock_cuda(under_mixed_precision)
    assert not result.fits
    assert result.peak_bytes == pytest.approx(peak, rel=0.1)
    assert "optimizer state" in set(result.breakdown["kind"])


def with_libraries():
    """Like cuDNN, the operator first tries a huge workspace, and its library takes some memory."""
    seen = set()

    @torch.library.custom_op("test::tuned", mutates_args=())
    def tuned(rows: torch.Tensor) -> torch.Tensor:
        mock_cuda.card().others_bytes = others_bytes + 30 * MIB
        torch.empty((8 if rows.shape in seen else 100) * MIB, dtype=torch.uint8, device="cuda")
        seen.add(rows.shape)
        return rows.clone()

    class Tuned(Mlp):
        def loss(self, batch):
            return super().loss(tuned(batch))

    with mock_cuda.headroom(200 * MIB):
        others_bytes = mock_cuda.card().others_bytes
        result = preflight(quiet_trainer(benchmark=True), Tuned(), Mlp.loader(8))
    return result.peak_bytes // MIB, result.limit_bytes // MIB


def test_autotuning_is_not_counted_and_the_libraries_are():
    assert run_on_mock_cuda(with_libraries) == (8, 170)


def with_a_small_host():
    api.free_host_bytes = lambda: MIB
    return [
        preflight(quiet_trainer(enable_checkpointing=saves), Mlp(1024), Mlp.loader(4)).fits
        for saves in (False, True)
    ]


def test_the_host_must_hold_the_checkpoint():
    assert run_on_mock_cuda(with_a_small_host) == [True, False]


def with_a_pluggable_allocator():
    def refuse(*_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    torch.cuda.memory_stats_as_nested_dict = torch.cuda.reset_peak_memory_stats = refuse
    torch.cuda.get_per_process_memory_fraction = refuse
    with pytest.raises(ValueError, match="pass limit="):
        preflight(quiet_trainer(), Mlp(), Mlp.loader(8))
    return preflight(quiet_trainer(), Mlp(), Mlp.loader(8), limit="1GiB").fits


def test_a_pluggable_allocator_needs_only_a_limit():
    assert run_on_mock_cuda(with_a_pluggable_allocator)
