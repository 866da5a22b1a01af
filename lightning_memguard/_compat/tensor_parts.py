"""The plain tensors inside sparse tensors and tensor subclasses."""

from collections.abc import Iterator

import torch
from torch import Tensor


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold this rank's data: of a DTensor, the local shard."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from dense_parts(part)
    elif tensor.layout == torch.sparse_coo:
        # The public accessors refuse the uncoalesced gradient of a sparse embedding.
        yield tensor._indices()
        yield tensor._values()
    elif tensor.layout == torch.strided:
        yield tensor
