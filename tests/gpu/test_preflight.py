import gc

import pytest
import torch

from lightning_memguard import preflight
from lightning_memguard.probes.data_cap import cuda_cap
from tests.forecast.models import LanguageModel, Lstm, ResNet, peak_of_a_fit
from tests.support import mock_cuda
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.gpu

# On a real card the step must dwarf cuBLAS's workspaces and the allocator's 20 MiB segments.
SCALE = 1 if mock_cuda.is_loaded() else 8
CASES = [
    pytest.param(LanguageModel, {"length": 48 * SCALE}, id="language model"),
    pytest.param(ResNet, {"side": 16 * SCALE}, id="ResNet"),
    pytest.param(Lstm, {"length": 32 * SCALE}, id="LSTM", marks=pytest.mark.real_gpu),
]


@pytest.mark.parametrize(("family", "shape"), CASES)
def test_the_peak_is_the_allocators_also_on_a_card_of_half_the_size(family, shape):
    def checked():
        return preflight(quiet_trainer(accelerator="cuda"), family(32 * SCALE), loader)

    loader = family.loader(16 * SCALE, **shape)
    peak = peak_of_a_fit(family(32 * SCALE), loader, accelerator="cuda")
    gc.collect()
    whole = checked()
    with cuda_cap(peak // 2):
        half = checked()
    assert (whole.fits, half.fits) == (True, False)
    assert whole.peak_bytes == pytest.approx(peak, rel=0.1)
    assert half.peak_bytes == pytest.approx(peak, rel=0.1)


def test_a_following_fit_is_bit_identical():
    def fitted(check_first):
        torch.manual_seed(0)
        model, loader = LanguageModel(), LanguageModel.loader(8)
        trainer = quiet_trainer(accelerator="cuda", precision="16-mixed")
        if check_first:
            preflight(trainer, model, loader)
            assert model.device.type == model.lm_head.weight.device.type == "cpu"
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            trainer.fit(model, loader)
        return model.state_dict()

    torch.testing.assert_close(fitted(True), fitted(False), rtol=0, atol=0)
