"""Derivatives as functions, with JAX's signatures: `grad`, `vjp`, `jvp`, `jacobian` and `hessian`."""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

from portanet.core.foreign import refuse_pytorch
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.errors import DTypeError, GradientError, ShapeError
from portanet.graph.linearization import Linearization
from portanet.graph.trees import NUMERIC, other_leaves, paired_leaves, with_leaves
from portanet.graph.vmap import vmap
from portanet.ops.operands import as_integers, on_device_of
from portanet.ops.primitives import along, cast, positions, reshape


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `f`'s result, a single number, and its gradient with respect to argument `argnums`.

    An argument may nest tensors in sequences, mappings and dataclasses, and its gradient has the same form. With
    several `argnums`, the gradients come as a tuple. No `grad` attribute is touched. Nest the calls for higher
    derivatives. With `has_aux`, `f` returns `(number, aux)`, and that pair takes the number's place.
    """
    chosen = as_integers("grad", "argnums", argnums)

    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = Linearization("grad", f, args, kwargs, chosen, has_aux)
        value = call.value
        if not isinstance(value, Tensor) or value.size != 1 or not value.dtype.is_float:
            found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
            raise GradientError(f"grad: the function must return one float, not {found}; reduce it, with sum() say")
        gradients = call.pull_back([literal(1, value.dtype, value.device, value.shape)])
        return (value, call.aux) if has_aux else value, _like_arguments(call, argnums, gradients)

    return update_wrapper(both, f, updated=())


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns just the gradient of `value_and_grad(f, argnums)`, or with `has_aux`, it and `aux`."""
    both = value_and_grad(f, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return update_wrapper(gradient, f, updated=())


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and the function v ↦ vᵀ·J, where J is the Jacobian there. With `has_aux`, `aux` comes third.

    That function takes a cotangent with the result's form, returns a tuple with one for each primal, and may be called
    many times.
    """
    call = _of_tensors("vjp", Linearization("vjp", fun, primals, {}, range(len(primals)), has_aux))

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        cotangents = _vectors("vjp", "cotangent", cotangent, call.value)
        return tuple(with_leaves(call.arguments, call.pull_back(cotangents)))

    return (call.value, pullback, call.aux) if has_aux else (call.value, pullback)


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)` and J·v, its derivative in the direction `tangents`. With `has_aux`, `aux` comes third.

    `primals` and `tangents` are tuples of the same form, with an item for each of the function's arguments.
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise DTypeError("jvp: primals and tangents are tuples of arguments; write jvp(f, (x,), (v,))")
    call = _of_tensors("jvp", Linearization("jvp", fun, primals, {}, range(len(primals)), has_aux))
    pushed = with_leaves(call.value, call.push_forward(_vectors("jvp", "tangent", tangents, call.arguments)))
    return (call.value, pushed, call.aux) if has_aux else (call.value, pushed)


def jacobian(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns ∂y/∂x, of shape (*y.shape, *x.shape), for y = `fun(...)` and its argument `argnums`.

    For nested ones, each y in the result's form is replaced by the argument's form. It is one backward pass under
    `vmap`, with an example for each element of y. With `has_aux`, it returns `(jacobian, aux)`.
    """
    return _jacobian("jacobian", fun, argnums, has_aux)


def hessian(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns ∂²y/∂x², of shape (*y.shape, *x.shape, *x.shape): the `jacobian` of the `jacobian`."""
    return _jacobian("hessian", _jacobian("hessian", fun, argnums, has_aux), argnums, has_aux)


def _jacobian(name: str, fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool) -> Callable[..., Any]:
    chosen = as_integers(name, "argnums", argnums)

    def blocks(call: Linearization, at: int) -> Any:
        y = call.outputs[at]
        if not y.dtype.is_float:
            raise DTypeError(f"{name}: a result of {y.dtype} has no derivative; return it as aux, with has_aux=True")
        places = positions(y.size, y.device)
        basis = reshape(cast(along(places, 0, 2) == places, y.dtype), (y.size, *y.shape))
        rows = vmap(lambda row: call.pull_back([row if each == at else None for each in range(len(call.outputs))]))
        shaped = [reshape(each, (*y.shape, *each.shape[1:])) for each in rows(basis)]
        return _like_arguments(call, argnums, shaped)

    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = _of_tensors(name, Linearization(name, fun, args, kwargs, chosen, has_aux))
        result = with_leaves(call.value, [blocks(call, at) for at in range(len(call.outputs))])
        return (result, call.aux) if has_aux else result

    return update_wrapper(derivative, fun, updated=())


def _like_arguments(call: Linearization, argnums: int | Sequence[int], tensors: Sequence[Tensor]) -> Any:
    nested = with_leaves(call.arguments, tensors)
    return tuple(nested) if isinstance(argnums, Sequence) else nested[0]


def _of_tensors(name: str, call: Linearization) -> Linearization:
    if others := [each for each in other_leaves(Tensor, call.value) if each is not None]:
        raise GradientError(
            f"{name}: the function returned a {type(others[0]).__name__}, which has no derivative; return tensors, "
            "and anything else as aux, with has_aux=True"
        )
    return call


def _vectors(name: str, kind: str, given: Any, like: Any) -> list[Any]:
    """The tangent or cotangent for each tensor in `like`, in its dtype. One that is not a float has None."""

    def checked(vector: Any, x: Tensor) -> Tensor:
        if not isinstance(vector, NUMERIC):
            refuse_pytorch(name, vector)
            raise DTypeError(f"{name}: a {kind} is a tensor, not {type(vector).__name__}")
        tensor = cast(on_device_of(name, x, vector, x.dtype), x.dtype)
        if tensor.shape != x.shape:
            raise ShapeError(f"{name}: a {kind} of shape {tensor.shape} does not fit a tensor of shape {x.shape}")
        return tensor._live()

    pairs = paired_leaves(f"{name}: the {kind}", given, like)
    return [checked(vector, x) if x.dtype.is_float else None for vector, x in pairs]
