"""Takes chance out of a comparison."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_memguard._compat.modes import Operation, OperationFilter, is_random, named_arguments


class SameDraws(OperationFilter):
    """Gives every row the same draw, so that rows can be compared together and apart."""

    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        # cuDNN builds its dropout state once, and asserts that the rate is not zero.
        if not is_random(operation) or name == "aten::_cudnn_init_dropout_state":
            return operation(*args, **kwargs)
        name = name.removeprefix("aten::").rstrip("_")
        named = named_arguments(operation, args, kwargs)
        arguments = {key: value for key, value in named.items() if value is not None}
        # Dropout, also inside attention and recurrent kernels.
        for rate in ("dropout_p", "dropout", *(["p"] if "dropout" in name else [])):
            if arguments.get(rate):
                position = list(named).index(rate)
                if position < len(args):
                    return operation(*args[:position], 0.0, *args[position + 1 :], **kwargs)
                return operation(*args, **{**kwargs, rate: 0.0})
        result = operation(*args, **kwargs)
        if name in ("randn", "randn_like", "normal") and not any(
            isinstance(arguments.get(key), Tensor) for key in ("mean", "std")
        ):
            result.fill_(arguments.get("mean", 0.0) + 0.3 * arguments.get("std", 1.0))
        elif name == "normal":
            result.copy_(torch.as_tensor(arguments["mean"]).expand_as(result))
        elif name in ("rand", "rand_like", "uniform"):
            # Low, so that a mask such as `rand < 0.15` selects something.
            result.fill_(0.9 * arguments.get("from", 0.0) + 0.1 * arguments.get("to", 1.0))
        elif name in ("randint", "randint_like", "random"):
            low, high = (arguments.get(a, arguments.get(b)) for a, b in _BOUNDS)
            result.fill_(((low or 0) + (high or 1)) // 2)
        elif name in ("bernoulli", "exponential", "poisson", "_standard_gamma"):
            result.fill_(1)
        elif name == "multinomial" and result.shape[-1] == 1:
            result.copy_(args[0].argmax(-1, keepdim=True))
        return result


_BOUNDS = (("low", "from"), ("high", "to"))
