"""State on the module that cannot be recorded. Recovery is never switched off in silence."""

from contextlib import suppress

import pytest
import torch

from tests.recovery.models import Deep, assert_same_weights, batches
from tests.support.plain_loop import compare_loops


def overwrite(output):
    """What CUDA graphs do to their last run's outputs, under `mode="reduce-overhead"`."""
    torch._C._set_storage_access_error_msg(output, "overwritten by a subsequent run")


def overwrite_storage(output):
    torch._C._set_storage_data_ptr_access_error_msg(output.untyped_storage()._cdata, "overwritten")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("spoil", [overwrite, overwrite_storage])
def test_an_output_that_cuda_graphs_have_overwritten_is_passed_over(spoil):
    class KeepsOutputs(Deep):
        def __init__(self):
            super().__init__()
            self.outputs, self.scale = {}, torch.ones((), dtype=torch.float64)

        def training_step(self, batch, index):
            if (last := self.outputs.get(index - 1)) is not None and len(batch[0]) == 44:
                with suppress(RuntimeError):  # An earlier attempt may have done it.
                    spoil(last)
            loss = super().training_step(batch, index)
            self.outputs[index] = loss.detach().clone()
            return loss

    assert_same_weights(*compare_loops(KeepsOutputs, batches(4), start=2))


def test_a_module_that_cannot_be_recorded_gets_one_notice_and_is_watched_instead():
    class Sealed(dict):
        def copy(self):
            raise TypeError("sealed")

    class Unrecordable(Deep):
        def __init__(self):
            super().__init__()
            self.table = Sealed()

    limited, free = compare_loops(Unrecordable, batches(3), start=1)
    assert_same_weights(limited, free)
    assert limited.said("notice") == (
        "a step that runs out of memory cannot be run again: the batch or the module cannot be "
        "copied (TypeError: sealed)."
    )
    assert limited.said("offload_enabled")
