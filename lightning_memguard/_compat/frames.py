"""Tells from a stack what torch or Lightning is doing. Stacks list the outermost call first."""

import re
from collections.abc import Sequence
from traceback import FrameSummary

Stack = Sequence[FrameSummary]

_LIGHTNING = r"/(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric)/"
_IN_LIGHTNING = re.compile(_LIGHTNING)
_LOADING = re.compile(
    rf"/torch/utils/data/|{_LIGHTNING}(loops/fetchers\.py|.*:_request_dataloader$)"
)
_COLLECTIVE = re.compile(r"/torch/(distributed/|nn/parallel/distributed\.py)")
_BACKWARD = re.compile(r"/torch/autograd/.*:(_engine_run_)?backward$")
_COMPILING = re.compile(
    r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)"
    r"|utils/cpp_extension)\.py|/triton/(compiler/|runtime/autotuner)"
)
_CHECKPOINTING = re.compile(r":_?(save|load)_checkpoint$|/torch/serialization\.py")
_DEBUGGING = re.compile(r"/(bdb|pydevd)\.py:")
_RECEIVING = re.compile(r"/torch/utils/data/dataloader\.py:_try_get_data$")
_WORKER_LOOP = re.compile(r"/torch/utils/data/_utils/worker\.py:_worker_loop$")
_QUEUE_GET = re.compile(r"/multiprocessing/queues\.py:get$")
_TRAINER_ENTRY = re.compile(rf"{_LIGHTNING}trainer/trainer\.py:(fit|validate|test|predict)$")


def _find(pattern: re.Pattern[str], stack: Stack) -> int | None:
    """The index of the innermost frame that matches."""
    for index in reversed(range(len(stack))):
        if pattern.search(f"{stack[index].filename}:{stack[index].name}".replace("\\", "/")):
            return index
    return None


def is_loading(stack: Stack) -> bool:
    """Making a loader, starting its workers or fetching a batch."""
    return _find(_LOADING, stack) is not None


def is_receiving(stack: Stack) -> bool:
    """Waiting for a DataLoader worker to send a batch."""
    return _find(_RECEIVING, stack) is not None


def is_in_collective(stack: Stack) -> bool:
    """In ``torch.distributed`` or DDP itself, rather than in a module that they wrap."""
    return _find(_COLLECTIVE, stack[-1:]) is not None


def is_in_backward(stack: Stack) -> bool:
    """In the autograd engine, where DDP waits for the other ranks' gradients."""
    return _find(_BACKWARD, stack[-1:]) is not None


def is_slow_by_nature(stack: Stack) -> bool:
    """Compiling, or reading or writing a checkpoint."""
    if _find(_COMPILING, stack) is not None:
        return True
    return _find(_CHECKPOINTING, stack) is not None and not is_loading(stack)


def is_lightning(frame: FrameSummary) -> bool:
    """In one of Lightning's packages."""
    return _find(_IN_LIGHTNING, [frame]) is not None


def is_in_debugger(stack: Stack) -> bool:
    """Paused at a breakpoint."""
    return _find(_DEBUGGING, stack) is not None


def is_idle_worker(stack: Stack) -> bool:
    """A DataLoader worker that waits to be asked for a batch."""
    loop = _find(_WORKER_LOOP, stack)
    return loop is not None and _find(_QUEUE_GET, stack[loop + 1 : loop + 2]) is not None


def from_worker_loop(stack: Stack) -> Stack:
    """A worker's own frames. A forked one also carries those of its parent."""
    return stack[_find(_WORKER_LOOP, stack) or 0 :]


def from_trainer_call(stack: Stack) -> Stack:
    """The frames from the user's call of ``fit`` or its siblings on."""
    return stack[max((_find(_TRAINER_ENTRY, stack) or 0) - 1, 0) :]
