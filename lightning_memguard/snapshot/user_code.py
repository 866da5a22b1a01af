"""Tells the user's code from libraries', and numbers its bytecode instructions.

Instructions and not lines, since ``a if b else c`` takes two code paths on one line.
"""

import dis
import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from types import CodeType
from typing import Literal

from torch import nn

OutputKind = Literal["print", "file"]

STDLIB = sysconfig.get_path("stdlib") + os.sep
# These may be installed anywhere, as from a clone or with `pip install --target`.
_FRAMEWORKS = (
    *("torch", "torchmetrics", "numpy", "lightning", "pytorch_lightning"),
    *("lightning_fabric", "lightning_utilities", "lightning_memguard"),
)
_LIBRARIES = (
    STDLIB,
    *(
        os.path.dirname(spec.origin) + os.sep
        for spec in map(find_spec, _FRAMEWORKS)
        if spec is not None and spec.origin is not None
    ),
)
# Using these names starts output. They show the line, and let a dry run stop before it.
_OUTPUT_NAMES: dict[str, OutputKind] = {
    "print": "print",
    **dict.fromkeys(("open", "save", "savez", "savetxt", "savefig", "save_image", "dump"), "file"),
    **dict.fromkeys(("write_text", "write_bytes", "to_csv", "to_parquet", "execute"), "file"),
    **dict.fromkeys(("experiment", "log_metrics", "mkdir", "makedirs", "unlink", "touch"), "file"),
}
_OFFSET_BITS = 24


@cache
def is_library_file(filename: str) -> bool:
    """Whether code comes from Python itself or from an installed package."""
    is_generated = filename.startswith(("<frozen", "<eval_with_key"))
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return is_generated or is_installed or filename.startswith(_LIBRARIES)


def is_library_module(name: str) -> bool:
    """The same for a module. A notebook's has no file."""
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return is_library_file(filename) if isinstance(filename, str) else name != "__main__"


class UserCode:
    """Numbers the instructions of one step's functions.

    Args:
        module: If it is installed as a package, the files that define its class count as the
            user's all the same.

    Attributes:
        named: The instructions that use an attribute, a global or a closure's variable.
        assigned: The names that those assign.
        stores: Those that assign an attribute or an item.
        outputs: Those that start output.
    """

    def __init__(self, module: nn.Module) -> None:
        homes = [sys.modules.get(kind.__module__) for kind in type(module).__mro__]
        frameworks = ("torch.", "lightning.pytorch.core", "pytorch_lightning.core")
        self._own_files = {
            getattr(home, "__file__", None)
            for home in homes
            if home is not None and not home.__name__.startswith(frameworks)
            if not home.__name__.startswith(("lightning.fabric", "lightning_fabric", "abc"))
        }
        self._first: dict[int, int] = {}
        self._codes: list[CodeType] = []
        self.named: dict[int, dis.Instruction] = {}
        self.assigned: set[str] = set()
        self.stores: set[int] = set()
        self._gradient_reads: set[int] = set()
        self.outputs: dict[int, OutputKind] = {}

    def is_users(self, filename: str) -> bool:
        """Whether a file's code is followed."""
        return filename in self._own_files or not is_library_file(filename)

    def first_number(self, code: CodeType) -> int:
        """An instruction's number is this plus its offset."""
        if (first := self._first.get(id(code))) is None:
            first = self._first[id(code)] = len(self._codes) << _OFFSET_BITS
            self._codes.append(code)
            instructions = list(dis.get_instructions(code))
            reads = (b for a, b in pairwise(instructions) if _is_gradient_read(a, b))
            self._gradient_reads.update(first + each.offset for each in reads)
            for each in instructions:
                if each.opname in ("STORE_ATTR", "STORE_SUBSCR"):
                    self.stores.add(first + each.offset)
                if each.opcode in dis.hasname or each.opcode in dis.hasfree:
                    self.named[first + each.offset] = each
                    if each.opname.startswith("STORE_"):
                        self.assigned.add(each.argval)
                    if kind := _OUTPUT_NAMES.get(each.argval):
                        self.outputs[first + each.offset] = kind
        return first

    def names(self, numbers: Iterable[int]) -> set[str]:
        """The attributes, globals and closure variables that these instructions use."""
        return {self.named[n].argval for n in self.named.keys() & numbers}

    def reads_gradients(self, numbers: Iterable[int]) -> bool:
        """Whether these instructions read a ``.grad``."""
        return not self._gradient_reads.isdisjoint(numbers)


def _is_gradient_read(before: dis.Instruction, each: dis.Instruction) -> bool:
    if each.opname == "LOAD_ATTR" and each.argval == "grad":
        return before.argval not in ("autograd", "func")
    return each.opcode in dis.hasname and each.argval in ("grad_norm", "clip_grad_norm_")
