"""An operator's error keeps its text on its way through our modes and TorchScript."""

import pytest
import torch

from lightning_memguard._compat.operators import handling_operators
from lightning_memguard.recovery.errors import can_retry


def test_a_failed_allocation_in_scripted_code_is_still_known_as_one():
    scripted = torch.jit.CompilationUnit("def f(x):\n    return x.new_empty([1 << 55])\n").f
    mode = handling_operators(lambda schema, run, args, kwargs: run(*args, **kwargs))
    with pytest.raises(RuntimeError) as caught, mode:
        scripted(torch.ones(1))
    assert can_retry(caught.value)
