"""A user's OpenCL source as an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, TypeAlias, overload

import pyopencl as cl

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Primitive, mixed_devices, needs_gradient
from portanet.core.placement import as_device
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import DType, DTypeLike, as_dtype, float32
from portanet.engines.device import Device
from portanet.engines.opencl.common.dialect import storage_type
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.opencl.runtime.user_kernels import BufferArgument, Function, KernelParameter, UserKernelSpec
from portanet.errors import DTypeError, EngineError, GradientError, ShapeError, TransformError
from portanet.graph.custom import custom_vjp
from portanet.graph.transforms import grad
from portanet.layout import Shape, contiguous
from portanet.ops.creation import zeros
from portanet.ops.operands import as_shape
from portanet.ops.operation import operation

Size: TypeAlias = int | Sequence[int]
_ResultType: TypeAlias = tuple[DType, Shape]


@dataclass(frozen=True)
class Output:
    """The shape and dtype of a kernel's result, where no tensor at hand has them."""

    shape: Size
    dtype: DTypeLike = float32


class Kernel:
    """The `__kernel` function `name` in the OpenCL C `source`, as an op that returns new tensors.

    Its parameters are the call's arguments in order, then a pointer for each result. `fallback(*arguments)` computes
    the same results from plain ops. It runs on engines that are not OpenCL, and gives the derivative where no
    `custom_vjp` does.
    """

    def __init__(self, source: str, name: str, *, fallback: Callable[..., Any] | None = None) -> None:
        if not (isinstance(source, str) and isinstance(name, str) and (fallback is None or callable(fallback))):
            raise DTypeError("Kernel: give the source and the kernel's name as strings, and the fallback as a function")
        self._source, self._name, self._fallback = source, name, fallback

    def __repr__(self) -> str:
        return f"Kernel({self._name!r})"

    @overload
    def __call__(
        self, *arguments: Any, like: Tensor | Output, global_size: Size | None = None, local_size: Size | None = None
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        *arguments: Any,
        like: Sequence[Tensor | Output],
        global_size: Size | None = None,
        local_size: Size | None = None,
    ) -> tuple[Tensor, ...]: ...

    def __call__(
        self,
        *arguments: Any,
        like: Tensor | Output | Sequence[Tensor | Output],
        global_size: Size | None = None,
        local_size: Size | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """A result with the shape and dtype of `like`, or for a list, a tuple of them. The kernel must fill each.

        An argument is a tensor, which arrives contiguous at a `const` pointer; a number, which takes its parameter's
        type; or a `pyopencl.LocalMemory`. `global_size` is by default the number of elements in the first result.
        """
        with scope.set(slots=None):  # the fallback must read its arguments as the kernel does
            return self._apply(*arguments, like=like, global_size=global_size, local_size=local_size)

    @operation(compute="nothing")
    def _apply(
        self, *arguments: Any, like: Any, global_size: Size | None, local_size: Size | None
    ) -> Tensor | tuple[Tensor, ...]:
        models = _listed(like)
        results = self._results(models)
        device = self._device(arguments, models)
        if isinstance(device.engine, OpenCLEngine):
            sizes = self._work_sizes(prod(results[0][1]) if global_size is None else global_size, local_size)
            outputs = self._launch(device, device.engine.function(self._source, self._name), arguments, results, *sizes)
        else:
            outputs = self._fall_back(device, arguments, results)
        return tuple(outputs) if isinstance(like, list | tuple) else outputs[0]

    def _results(self, models: Sequence[Any]) -> list[_ResultType]:
        if not models or not all(isinstance(each, Tensor | Output) for each in models):
            raise DTypeError(f"{self._name}: like= takes a tensor, an Output(shape, dtype), or a list of those")
        return [(as_dtype(each.dtype), as_shape(self._name, each.shape)) for each in models]

    def _device(self, arguments: Sequence[Any], models: Sequence[Any]) -> Device:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        for tensor in tensors:
            if tensor.device is not tensors[0].device:
                raise mixed_devices(self._name, tensors[0]._value, tensor._value)
        return next((each.device for each in (*tensors, *models) if isinstance(each, Tensor)), None) or as_device()

    def _work_sizes(self, global_size: Size, local_size: Size | None) -> tuple[Shape, Shape | None]:
        whole = as_shape(self._name, global_size)
        group = None if local_size is None else as_shape(self._name, local_size)
        if not 1 <= len(whole) <= 3:
            raise ShapeError(f"{self._name}: global_size is {whole}; give one to three lengths")
        if group is not None and (
            len(group) != len(whole) or any(not g or w % g for w, g in zip(whole, group, strict=True))
        ):
            raise ShapeError(f"{self._name}: local_size {group} does not divide global_size {whole}; round that up")
        return whole, group

    def _launch(
        self,
        device: Device,
        function: Function,
        arguments: Sequence[Any],
        results: Sequence[_ResultType],
        global_size: Shape,
        local_size: Shape | None,
    ) -> list[Tensor]:
        function.check_count(len(arguments) + len(results), "the last ones are the results, one for each in like=")
        passed = [_passed(function, *pair) for pair in zip(function.parameters, arguments, strict=False)]
        for parameter, (dtype, shape) in zip(function.parameters[len(arguments) :], results, strict=True):
            device.require(dtype)
            _check_pointer(function, parameter, "output", dtype)
            passed.append(BufferArgument(dtype.itemsize, prod(shape)))
        if 0 in global_size or all(0 in shape for _, shape in results):  # OpenCL refuses to launch nothing
            outputs = [zeros(shape, dtype=dtype, device=device) for dtype, shape in results]
        else:
            spec = UserKernelSpec(function, tuple(passed), global_size, local_size)
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            outputs = _run.several(literal(0, float32, device), *tensors, spec=spec, results=tuple(results))
        if not needs_gradient([each._live() for each in arguments if isinstance(each, Tensor)]):
            return outputs
        return [
            custom_vjp(_keep_arguments, partial(self._pull_back, at))(output, *arguments)
            for at, output in enumerate(outputs)
        ]

    def _pull_back(self, result: int, arguments: Sequence[Any], cotangent: Tensor) -> list[Tensor | None]:
        fallback = self._fallback
        if fallback is None:
            raise GradientError(
                f"{self._name}: the kernel has no derivative; give it a fallback, or a backward pass by pn.custom_vjp"
            )

        def weighted(*given: Any) -> Tensor:
            return (_listed(fallback(*given))[result] * cotangent).sum()

        floats = [at for at, each in enumerate(arguments) if isinstance(each, Tensor) and each.dtype.is_float]
        gradients = dict(zip(floats, grad(weighted, floats)(*arguments), strict=True))
        return [None, *map(gradients.get, range(len(arguments)))]

    def _fall_back(self, device: Device, arguments: Sequence[Any], results: Sequence[_ResultType]) -> list[Tensor]:
        if self._fallback is None:
            raise EngineError(
                f"{self._name}: an OpenCL kernel cannot run on {device}; use an OpenCL device, or give it a fallback"
            )
        with scope.set(device=device):
            outputs = _listed(self._fallback(*arguments))
        found = [(each.dtype, each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in outputs]
        if found != results:
            raise ShapeError(f"{self._name}: the fallback returned {found}, but like= asks for {results}")
        return outputs


@Primitive
def _run(anywhere: Node, *inputs: Node, spec: UserKernelSpec, results: tuple[_ResultType, ...]) -> list[Node]:
    """`anywhere` only tells the device, for a kernel that takes no tensor."""
    dense = [node if node.layout.is_contiguous else nodes.copy(node) for node in inputs]
    return nodes.kernel(lambda *_: spec, dense, [(dtype, contiguous(shape)) for dtype, shape in results])


@_run.batching
def _refuse_examples(*operands: Tensor, spec: UserKernelSpec, results: object) -> None:
    raise TransformError(f"vmap: the OpenCL kernel {spec.name} cannot be batched; call it outside, on the whole batch")


def _passed(function: Function, parameter: KernelParameter, argument: Any) -> BufferArgument | bytes | int:
    if parameter.role == "number":
        return function.number(parameter, argument)
    wanted, remedy = (cl.LocalMemory, "a pyopencl.LocalMemory") if parameter.role == "local" else (Tensor, "a tensor")
    if not isinstance(argument, wanted):
        raise DTypeError(f"{function.name}: `{parameter.name}` takes {remedy}, not a {type(argument).__name__}")
    if not isinstance(argument, Tensor):
        return int(argument.size)
    _check_pointer(function, parameter, "input", argument.dtype)
    return BufferArgument(argument.dtype.itemsize, argument.size)


def _check_pointer(function: Function, parameter: KernelParameter, role: str, dtype: DType) -> None:
    if parameter.role != role:
        # Other tensors may share an argument's buffer, so a write to it would change them too.
        what, qualifiers = (
            ("an argument, which is never written", "__global const") if role == "input" else ("a result", "__global")
        )
        raise DTypeError(
            f"{function.name}: `{parameter.name}` is {what}; declare it `{qualifiers} {storage_type(dtype)} *`"
        )
    if not parameter.holds(dtype):
        raise DTypeError(
            f"{function.name}: `{parameter.name}` points to {parameter.type}, but its tensor is {dtype}; "
            f"convert that with astype, or declare the pointer as {storage_type(dtype)}"
        )


def _keep_arguments(output: Tensor, *arguments: Any) -> tuple[Tensor, Sequence[Any]]:
    return output, arguments


def _listed(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
