"""What all optimizers share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from portanet.core.autodiff import no_grad
from portanet.core.parameter import Parameter
from portanet.core.precision import DEFAULT
from portanet.core.scope import scope
from portanet.core.tape import Leaf
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.transfer import followed
from portanet.dtypes import DType, float32, float64
from portanet.engines.device import Device
from portanet.errors import ArgumentError, DTypeError
from portanet.nn.watched import Watched
from portanet.ops.creation import asarray, full
from portanet.ops.faults import no_fault
from portanet.ops.logic import where
from portanet.ops.primitives import cast
from portanet.optim.groups import ParameterGroup

Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]

_PYTORCH_SWITCHES = ("amsgrad", "decoupled_weight_decay", "maximize")  # those that change the update


class Optimizer(Watched):
    """Updates `params`: tensors, or dicts that each hold `params` and hyperparameters of their own.

    A subclass passes its default hyperparameters, and defines `step`. To run under jit, it fills `state` in
    `__init__`, and `step` writes into those tensors.
    """

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
            raise DTypeError(f"{type(self).__name__}: pass model.parameters() or a list, not a {type(params).__name__}")
        self.defaults = dict(defaults)
        self.param_groups: list[ParameterGroup] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        given: list[Any] = list(params)
        if not given:
            raise ArgumentError(
                f"{type(self).__name__}: there are no parameters; a module finds those that are nn.Parameter attributes"
            )
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        forbid("creating an optimizer or a parameter group", "create it before the call")
        name = type(self).__name__
        if "params" not in param_group:
            raise ArgumentError(f"{name}: a group has no 'params'; write {{'params': model.parameters(), 'lr': ...}}")
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        for param in params:
            if not isinstance(param, Tensor):
                raise DTypeError(
                    f"{name}: a parameter is a tensor, not a {type(param).__name__}; use model.parameters()"
                )
            if param._origin is not None and not isinstance(param._origin.entry, Leaf):
                raise ArgumentError(f"{name}: a computed tensor collects no gradient; wrap it in nn.Parameter")
        every = [*self._parameters(), *params]
        if len(set(map(id, every))) < len(every):
            raise ArgumentError(f"{name}: a parameter is listed twice, and would be updated twice; list it once")
        group = ParameterGroup({**self.defaults, **param_group, "params": params})
        self._validate(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, or if not `set_to_none`, fill them with zeros."""
        for param in self._parameters():
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad[...] = 0

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update each parameter that has a gradient. `closure`, if given, is called first, and its loss returned."""
        loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                operands: dict[tuple[DType, Device], list[Tensor]] = {}
                for param in group["params"]:
                    if (grad := param.grad) is None:
                        continue
                    kind = working_dtype(param), param.device
                    if kind not in operands:
                        operands[kind] = [followed(read, *kind) for read in self._coefficients(group)]
                    self._update(param, grad, group, operands[kind])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state and hyperparameters, in which parameters go by their position."""
        numbers = {id(param): number for number, param in enumerate(self._parameters())}
        return {
            "state": {
                numbers[id(param)]: {name: _snapshot(value) for name, value in self.state[param].items()}
                for param in self._parameters()
                if param in self.state
            },
            "param_groups": [
                {**group, "params": [numbers[id(param)] for param in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, whose tensors move to their parameters' devices.

        On any error nothing changes.
        """
        forbid("loading an optimizer's state", "load it before the call")
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ArgumentError("load_state_dict: this is not an optimizer's state_dict; pass what state_dict() gave")
        sizes, saved_sizes = (
            [len(each["params"]) for each in groups] for groups in (self.param_groups, state_dict["param_groups"])
        )
        if sizes != saved_sizes:
            raise ArgumentError(
                f"load_state_dict: the saved optimizer has groups of {saved_sizes} parameters and this one of {sizes}; "
                "build it over the same parameters"
            )
        for saved in state_dict["param_groups"]:
            if missing := [name for name in self.defaults if name not in saved]:
                raise ArgumentError(
                    f"load_state_dict: the saved optimizer has no {', '.join(missing)}, so it was not "
                    f"{type(self).__name__}; build the kind that was saved"
                )
            self._validate(ParameterGroup(saved))
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        state = {
            param: {
                name: _restored(name, value, param)
                for name, value in state_dict["state"][number].items()
                if value is not None  # PyTorch's way to say that there is no momentum yet
            }
            for number, param in zip(numbers, self._parameters(), strict=True)
            if number in state_dict["state"]
        }
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({**saved, "params": group["params"]})
        self.state = defaultdict(dict, state)

    # For the built-in optimizers, each of which is one fused op

    def _validate(self, group: ParameterGroup) -> None:
        for name in ("lr", "eps", "momentum", "weight_decay"):
            if not group.get(name, 0) >= 0:
                raise ArgumentError(f"{type(self).__name__}: {name} is {group[name]}, and must be zero or more")
        for name in _PYTORCH_SWITCHES:
            if group.get(name) and name not in self.defaults:
                raise ArgumentError(f"{type(self).__name__}: {name} is not supported; turn it off")

    def _coefficients(self, group: ParameterGroup) -> Sequence[Callable[[], float]]:
        """The numbers that `_update` takes as operands, each worked out on the host in double precision."""
        return []

    def _update(self, param: Tensor, grad: Tensor, group: ParameterGroup, coefficients: Sequence[Tensor]) -> None:
        raise DTypeError(f"{type(self).__name__} has no step method; define one")

    def _state(self, param: Tensor, name: str, start: Callable[[Mapping[str, Any]], float] = lambda state: 0) -> Tensor:
        """One of a parameter's state tensors. A missing one is filled with `start(the parameter's other state)`."""
        trace, device = scope.trace, param.device
        with scope.set(trace=None):  # made for real even under jit, so that the second step compiles nothing
            state = self.state.setdefault(param, {})
            if name not in state:
                shape = () if name == "step" else param.shape
                state[name] = full(shape, start(state), dtype=_state_dtype(name, param), device=device)
            elif state[name].device is not device:
                state[name] = state[name].to_device(device)
        tensor: Tensor = state[name]
        if trace is None:
            return tensor
        attributes = vars(self)  # which replays read faster than a watched attribute
        shadow = trace.probe(tensor, lambda *_: attributes["state"].get(param, {}).get(name), f"the optimizer's {name}")
        assert shadow is not None
        return shadow

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]


def working_dtype(param: Tensor) -> DType:
    """The `optimizer` slot of the parameter's profile. `float64` is never narrowed."""
    return (
        float64 if param.dtype is float64 else (param.precision if isinstance(param, Parameter) else DEFAULT).optimizer
    )


def with_decay(grad: Tensor, param: Tensor, weight_decay: Tensor) -> Tensor:
    """grad + weight_decay · param, in the decay's dtype. No decay means none, even for an infinite parameter."""
    grad = cast(grad, weight_decay.dtype)
    return where(weight_decay == 0, grad, grad + weight_decay * cast(param, weight_decay.dtype))


def unless_faulted(old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
    """The new values in the old ones' dtypes, or the old values while a bad index waits to be reported."""
    is_sound = no_fault(old[0].device)
    return [where(is_sound, cast(after, before.dtype), before) for before, after in zip(old, new, strict=True)]


def _state_dtype(name: str, param: Tensor) -> DType:
    return float32 if name == "step" else working_dtype(param)


def _snapshot(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _restored(name: str, value: Any, param: Tensor) -> Any:
    """Any library's array as a tensor beside `param`."""
    if not hasattr(value, "__array__") and name != "step":
        return value
    tensor = asarray(value, dtype=_state_dtype(name, param), device=param.device).detach()
    if tensor.shape not in ((), param.shape):
        raise ArgumentError(
            f"load_state_dict: the saved {name} has shape {tensor.shape} and its parameter {param.shape}; "
            "build the optimizer over the same parameters, in the same order"
        )
    return tensor
