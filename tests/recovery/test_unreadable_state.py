"""State on the module that cannot be read."""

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


def test_an_object_that_raises_when_it_is_read_does_no_harm():
    class Sealed(dict):
        def __iter__(self):
            raise TypeError("sealed")

    class Unreadable(Deep):
        def __init__(self):
            super().__init__()
            self.table = Sealed(a=1)

    assert_same_weights(*compare_loops(Unreadable, batches(3), start=1))
