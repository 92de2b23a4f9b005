"""Checks for users' own layers and derivatives."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.core.precision import Precision
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.values import share
from portanet.dtypes import DTypeLike, as_dtype, float32, float64
from portanet.errors import ArgumentError
from portanet.graph.linearization import derivatives
from portanet.graph.trees import leaves, map_leaves
from portanet.nn.module import Module
from portanet.nn.ternary import BitLinear
from portanet.ops.creation import asarray
from portanet.ops.joining import concat
from portanet.ops.random import get_rng_state, set_rng_state

__all__ = ["gradcheck"]

# A central difference errs by about step² from curvature and eps / step from rounding, which are equal near eps^(1/3).
_STEP_AND_TOLERANCE = {float64: (1e-6, 1e-5), float32: (4e-3, 2e-2)}
_MOST_ELEMENTS = 48
_NUMERIC: Any = Tensor | np.ndarray | float


def gradcheck(
    fn_or_module: Callable[..., Any], *inputs: Any, tolerance: float | None = None, dtype: DTypeLike | None = None
) -> float:
    """Check the gradients for float inputs, and a module's parameters, against central differences.

    It works on copies in `dtype`, by default `float64` if the device has it. Each tensor is checked in up to 48
    elements, and along a random direction that covers the rest. Returns the largest error, relative to the tensor's
    largest gradient or to the largest output if that is more. An error over `tolerance` (1e-5, or 2e-2 in `float32`)
    raises `AssertionError` with the culprit.

    A module's copy has that dtype in every slot, whatever its profile. The latent weights of a `BitLinear` are left
    out, since a straight-through gradient is not meant to be the slope.
    """
    while isinstance(getattr(fn_or_module, "__wrapped__", None), Module):  # pn.jit(module)
        fn_or_module = vars(fn_or_module)["__wrapped__"]
    owner = getattr(fn_or_module, "__self__", fn_or_module)  # module.forward
    fn = copy.deepcopy(fn_or_module) if isinstance(owner, Module) else fn_or_module
    module = getattr(fn, "__self__", fn)
    args = map_leaves(_NUMERIC, lambda x: asarray(x).detach(), list(inputs))
    checked = {
        f"input {at}" + ("" if x is arg else f", tensor {number}"): x
        for at, arg in enumerate(args)
        for number, x in enumerate(leaves(Tensor, arg))
        if x.dtype.is_float
    }
    floats = list(checked.values())
    if isinstance(module, Module):
        latent = {each.weight for each in module.modules() if isinstance(each, BitLinear)}
        trained = [(name, x) for name, x in module.named_parameters() if x.requires_grad and x not in latent]
        checked |= {f"parameter {name}": x for name, x in trained}
        floats += [x for x in (*module.parameters(), *module.buffers()) if x.dtype.is_float]
    if not checked:
        raise ArgumentError("gradcheck: there is no float input and no parameter to check")
    dtype = as_dtype(dtype or (float64 if floats[0].device.info.float64 else float32))
    if dtype not in _STEP_AND_TOLERANCE:
        raise ArgumentError(f"gradcheck: differences in {dtype} are too coarse; pass float32 or float64")
    step, usual_tolerance = _STEP_AND_TOLERANCE[dtype]
    for x in floats:
        x._value, x._grad = share(x.detach().astype(dtype)._value), None
    for each in module.modules() if isinstance(module, Module) else ():
        each._precision = Precision(param=dtype, compute=dtype, stable=dtype, optimizer=dtype)
    for x in checked.values():
        x.requires_grad = True

    rng, random_state = np.random.default_rng(0), get_rng_state()
    weights: list[Tensor] = []

    def terms() -> Tensor:
        """The outputs times random weights. A plain sum of them would hide a wrong transpose."""
        set_rng_state(random_state)
        with scope.set(precision=None):  # or a use_precision block would warn that the copy has another profile
            result = fn(*map_leaves(Tensor, Tensor.copy, args))
        outputs = [y.astype(dtype) for y in leaves(Tensor, result) if y.dtype.is_float]
        if not outputs:
            raise ArgumentError("gradcheck: the function returns no float tensor")
        weights[:] = weights or [asarray(rng.standard_normal(y.shape), dtype=dtype, device=y.device) for y in outputs]
        return concat([y * weight for y, weight in zip(outputs, weights, strict=True)], axis=None)

    def slope(x: Tensor, direction: NDArray[Any]) -> float:
        centre, ends = x.detach(), []
        with scope.set(recording=False):
            for distance in (step, -step):
                x[...] = centre + distance * direction
                ends.append(terms().numpy())
            x[...] = centre
        return float((ends[0] - ends[1]).sum()) / (2 * step)

    with scope.set(recording=True):
        value = terms()
    with scope.set(recording=False):
        gradients = derivatives(value, list(checked.values()), [x._origin for x in checked.values()])
    # A gradient much smaller than the outputs is lost in their rounding, and cannot be judged by its own size.
    resolution = max(float(np.abs(value.numpy()).max(initial=0)), 1e-30)
    errors = {}
    for (name, x), gradient in zip(checked.items(), gradients, strict=True):
        claimed = gradient.numpy()
        misses = [abs(slope(x, each) - np.vdot(claimed, each)) for each in _directions(x, rng)]
        errors[name] = float(np.max(misses, initial=0) / np.abs(claimed).max(initial=resolution))
    set_rng_state(random_state)
    limit = usual_tolerance if tolerance is None else tolerance
    if wrong := [f"{name} (by {error:.2g})" for name, error in errors.items() if not error <= limit]:
        raise AssertionError(f"gradcheck: the gradient is off for {', '.join(wrong)}; the tolerance is {limit:g}")
    return max(errors.values())


def _directions(x: Tensor, rng: np.random.Generator) -> list[NDArray[Any]]:
    """Unit vectors in the shape of `x`."""
    directions = [np.arange(x.size) == element for element in rng.permutation(x.size)[:_MOST_ELEMENTS]]
    if x.size > _MOST_ELEMENTS:
        directions.append(rng.standard_normal(x.size))
    return [(each / np.linalg.norm(each)).reshape(x.shape) for each in directions]
