"""Reads from a traceback what the program was doing when memory ran out.

The patterns run on squeezed text (see `log_text`), and their blanks are for the reader only. A
Windows path has lost its backslashes there, so every slash is optional.
"""

import re
import traceback
from typing import Literal

from lightning_memguard.diagnosis.log_text import ProcessOutput

Site = Literal[
    "load",
    "save",
    "weights",
    "loader",
    "transfer",
    "collective",
    "epoch_end",
    "hook",
    "optimizer",
    "loss",
]

TRACEBACK_LIMIT_CHARACTERS = 65536
# Rich and IPython show several lines of source between the last frame and the error.
_LAST_FRAME_CHARACTERS = 2000
# Between an error's type and the words that we know, as "[enforce fail at alloc_cpu.cpp:117]".
_PREAMBLE_CHARACTERS = 100
_MEMORY_ERROR_TYPES = ("memoryerror:", "runtimeerror:", "oserror:")

# What lies between a file's name and a function's, as Python, Rich, IPython and pytest write it.
_IN = r'"? (?:,? line \d+, | :\d+[,:]?)? in (?:\w{1,64}\.){0,3}'


def _frames(*alternatives: tuple[str, str]) -> re.Pattern[str]:
    """Finds a frame that matches one of the pairs of a file's ending and a function's start."""
    return re.compile(
        "|".join(f"(?:{file}){_IN}(?:{function})" for file, function in alternatives),
        re.VERBOSE,
    )


# A notebook's cell ends in a bracket, and standard input in ">".
_ANY_FILE = r"\.py | > | \]"
_FRAME = _frames((_ANY_FILE, r"[a-z_<]"))
_ERROR_LINE = re.compile(r"[a-z][\w.]{0,100}(?:error|exception|interrupt):")
# An optimizer calls the step through its closure, so it is on the stack of every training step.
_STEP = _frames((_ANY_FILE, "(?:training|validation|test|predict)_step | (?:_wrap_)?closure"))
_PASS = _frames((r"module\.py", "_call_impl"), (r"_tensor\.py", "backward"))
_OPTIMIZER = _frames(
    (r"(?:torch|bitsandbytes)/?optim/?\w{1,32}\.py | adamw?\.py", ""),
    (r"grad_scaler\.py | clip_grad\.py", ""),
    (r"stage(?:3|_1_and_2)\.py", "step"),  # DeepSpeed
)
# The first that is on the stack wins: loading runs code of optimizers, and hooks run collectives.
_SITES: dict[Site, re.Pattern[str]] = {
    "load": _frames(
        (r"serialization\.py", "(?:_legacy)?_?load"),
        (_ANY_FILE, "load_(?:from_checkpoint|checkpoint|state_dict)"),
    ),
    "save": _frames(
        (r"serialization\.py", "(?:_legacy)?_?save"),
        (_ANY_FILE, "(?:save|dump)_checkpoint | _atomic_save | save_pretrained"),
    ),
    "weights": _frames((r"modules/?module\.py", "_apply"), (_ANY_FILE, "model_to_device")),
    "loader": _frames((r"fetch\.py", "fetch"), (r"dataloader\.py", "_next_data")),
    "transfer": _frames((_ANY_FILE, "(?:transfer_)?batch_to_device")),
    "collective": _frames(
        (r"distributed_c10d\.py | _collectives\.py | distributed/?n?n/?functional\.py", ""),
        (_ANY_FILE, "_?all_gather | gather_all_tensors"),
    ),
    "epoch_end": _frames(
        (_ANY_FILE, "(?:on_)?(?:train|training|validation|test|predict)_epoch_end"),
        (_ANY_FILE, "on_(?:train|validation|test|predict|fit)_end"),
    ),
    "hook": _frames(
        (_ANY_FILE, "on_(?:train|validation|test|predict|fit|sanity_check)_"),
        (_ANY_FILE, "on_before_optimizer_step"),
    ),
    "optimizer": _OPTIMIZER,
    "loss": _frames(
        (r"functional\.py", "(?:binary_)?cross_entropy | kl_div | (?:nll|ctc|mse|l1)_loss"),
        (r"modules/?loss\.py | loss_utils\.py", ""),
    ),
}


def site_before(output: ProcessOutput, start: int, end: int) -> Site | None:
    """Where the traceback that ends at a message was. None for a step itself, or if unknown.

    Args:
        output: The text.
        start: How far back the traceback can begin.
        end: Where the message starts.
    """
    text = output.text
    start = max(start, end - TRACEBACK_LIMIT_CHARACTERS)
    start = max(start, text.rfind("traceback(mostrecentcalllast)", start, end))
    last_frame = _end_of_last(_FRAME, text, max(start, end - _LAST_FRAME_CHARACTERS), end)
    if last_frame is None:
        return None
    return _site(text[start:end]) if _leads_to(output, last_frame, end) else None


def _leads_to(output: ProcessOutput, last_frame: int, message: int) -> bool:
    """Whether a traceback is that of a message, and did not end in another error before it."""
    lines = output.starts_between(last_frame, message)
    errors = [error for line in lines if (error := _ERROR_LINE.match(output.text, line, message))]
    if len(errors) != 1:
        return not errors
    (error,) = errors
    is_wrapped = (
        error[0].endswith(_MEMORY_ERROR_TYPES) and message - error.end() < _PREAMBLE_CHARACTERS
    )
    return is_wrapped or output.line_at(error.start()) == output.line_at(message)


def site_of(*errors: BaseException) -> Site | None:
    """The same for live exceptions, the outermost first."""
    frames = (frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__))
    text = ";".join(f"{frame.f_code.co_filename}in{frame.f_code.co_name}" for frame in frames)
    return _site(text.lower().replace("\\", "/"))


def _site(stack: str) -> Site | None:
    stack = stack[_end_of_last(_STEP, stack, 0, len(stack)) or 0 :]
    for site, frames in _SITES.items():
        found = _end_of_last(frames, stack, 0, len(stack))
        # A plain loop's closure can have any name.
        if found is not None and not (site == "optimizer" and _PASS.search(stack, found)):
            return site
    return None


def _end_of_last(pattern: re.Pattern[str], text: str, start: int, end: int) -> int | None:
    return max((match.end() for match in pattern.finditer(text, start, end)), default=None)
