"""Tells from a stack what torch or Lightning is doing. Stacks list the outermost call first."""

import re
from collections.abc import Sequence
from traceback import FrameSummary
from typing import NamedTuple

Stack = Sequence[FrameSummary]


class FramePattern(NamedTuple):
    """A regular expression for frames, which it sees as ``file:function``."""

    pattern: str

    def positions(self, stack: Stack) -> list[int]:
        names = (f"{frame.filename}:{frame.name}".replace("\\", "/") for frame in stack)
        return [index for index, name in enumerate(names) if re.search(self.pattern, name)]

    def is_in(self, stack: Stack) -> bool:
        return bool(self.positions(stack))


_LIGHTNING = r"/(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric)/"
LIGHTNING = FramePattern(_LIGHTNING)
TRAINER_CALL = FramePattern(rf"{_LIGHTNING}trainer/trainer\.py:(fit|validate|test|predict)$")
LOADING = FramePattern(rf"/torch/utils/data/|{_LIGHTNING}(loops/fetchers|.*:_request_dataloader$)")
RECEIVING = FramePattern(r"/torch/utils/data/dataloader\.py:_try_get_data$")
WORKER_LOOP = FramePattern(r"/torch/utils/data/_utils/worker\.py:_worker_loop$")
QUEUE_GET = FramePattern(r"/multiprocessing/queues\.py:get$")
COLLECTIVE = FramePattern(r"/torch/(distributed/|nn/parallel/distributed\.py)")
BACKWARD = FramePattern(r"/torch/autograd/.*:(_engine_run_)?backward$")
CHECKPOINTING = FramePattern(r":_?(save|load)_checkpoint$|/torch/serialization\.py")
DEBUGGING = FramePattern(r"/(bdb|pydevd)\.py:")
COMPILING = FramePattern(
    r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)"
    r"|utils/cpp_extension)\.py|/triton/(compiler/|runtime/autotuner)"
)
