"""Functions that run before and after a module's `forward`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from portanet.errors import DTypeError
from portanet.nn.watched import Watched, forbid_change


class _Hook:
    """One registration. It is equal only to itself, so a function can be registered twice and removed once."""

    def __init__(
        self, function: Callable[..., Any], *, is_before: bool, with_kwargs: bool, always_call: bool = False
    ) -> None:
        self.function, self.is_before = function, is_before
        self.with_kwargs, self.always_call = with_kwargs, always_call

    def before(self, module: object, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        changed = self.function(module, args, kwargs) if self.with_kwargs else self.function(module, args)
        if changed is None:
            return args, kwargs
        if not self.with_kwargs:
            return changed if isinstance(changed, tuple) else (changed,), kwargs
        if not (isinstance(changed, tuple) and len(changed) == 2 and isinstance(changed[1], dict)):
            raise DTypeError(
                f"a pre-hook of {type(module).__name__} returned a {type(changed).__name__}; "
                "with with_kwargs=True, return None or the pair (args, kwargs)"
            )
        return changed

    def after(self, module: object, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        changed = self.function(module, args, *([kwargs] if self.with_kwargs else []), output)
        return output if changed is None else changed


@dataclass(eq=False, repr=False)
class RemovableHandle:
    """`remove()` takes the hook off its module, and so does the end of a `with` block on the handle."""

    _module: "Hookable"
    _hook: _Hook

    def remove(self) -> None:
        forbid_change(self._module, "removing a hook")
        self._module._hooks = tuple([hook for hook in self._module._hooks if hook is not self._hook])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


class Hookable(Watched):
    """The part of `Module` that keeps hooks. They are one tuple, which jit guards like any other attribute."""

    _hooks: tuple[_Hook, ...]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_hooks"] = ()
        return self

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each `forward`. A result other than None replaces `args`.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and such a result is the pair `(args, kwargs)`.
        """
        return self._add_hook(_Hook(hook, is_before=True, with_kwargs=with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`. A result other than None replaces `output`.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. With `always_call` it runs even if the call
        raises, and `output` is None if there is none yet.
        """
        return self._add_hook(_Hook(hook, is_before=False, with_kwargs=with_kwargs, always_call=always_call), prepend)

    def _add_hook(self, hook: _Hook, prepend: bool) -> RemovableHandle:
        if not callable(hook.function):
            raise DTypeError(f"a hook of {type(self).__name__} must be a function, not {type(hook.function).__name__}")
        forbid_change(self, "adding a hook")
        self._hooks = (hook, *self._hooks) if prepend else (*self._hooks, hook)
        return RemovableHandle(self, hook)

    def _call_with_hooks(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooks, output = self._hooks, None
        waiting = iter([hook for hook in hooks if not hook.is_before])
        try:
            for hook in hooks:
                if hook.is_before:
                    args, kwargs = hook.before(self, args, kwargs)
            output = forward(*args, **kwargs)
            for hook in waiting:
                output = hook.after(self, args, kwargs, output)
        except Exception:
            for hook in waiting:
                if hook.always_call:
                    hook.after(self, args, kwargs, output)
            raise
        return output
