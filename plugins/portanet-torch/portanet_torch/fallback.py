"""What happens to an op that the table lacks: an error, or if the user allows it, a trip to the CPU."""

import os
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import portanet as pn
from portanet_torch.table import AtenOp, bound
from portanet_torch.tensors import DEVICE

_SETTING = "PORTANET_TORCH_FALLBACK"
_warned: set[str] = set()


def missing(op: AtenOp, *args: Any, **kwargs: Any) -> Any:
    name, setting = op._schema.name, os.environ.get(_SETTING) or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"{_SETTING} is {setting!r}; set it to 1 or 0")
    can_return = not op.is_view and "sparse" not in name  # the others' results could not come back to the device
    if setting == "0" or not can_return:
        remedy = f", or set {_SETTING}=1 to have that done for you" if can_return else ""
        raise NotImplementedError(f"the portanet device has no {op.name()}; run it on the CPU{remedy}")
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"the portanet device has no {name}, so it runs on the CPU", pn.PortanetWarning, stacklevel=2)
    return _on_host(op, args, kwargs)


def _on_host(op: AtenOp, args: Any, kwargs: dict[str, Any]) -> Any:
    originals: dict[int, torch.Tensor] = {}

    def download(x: Any) -> Any:
        if isinstance(x, torch.device):
            return torch.device("cpu")
        originals[id(copy := x.cpu())] = x
        return copy

    args, kwargs = tree_map_only((torch.Tensor, torch.device), download, (args, kwargs))
    made = op(*args, **kwargs)
    for argument, given in zip(op._schema.arguments, bound(op, args, kwargs), strict=True):
        if argument.is_write:
            tree_map_only(torch.Tensor, lambda x: originals[id(x)].resize_(x.shape).copy_(x), given)
    return tree_map_only(torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(DEVICE), made)
