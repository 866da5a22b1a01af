"""Marks for the tests that an older torch cannot run."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

needs_fsdp2 = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on a CPU"
)
needs_compile_under_modes = pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "ignore_compile_internals"),
    reason="this torch stops compiling under the dispatch modes with which tests count memory",
)
needs_visible_saved_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides saved tensors"
)
