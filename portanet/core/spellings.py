"""Answers PyTorch's name for a tensor's method, or for a function, with an error that gives portanet's spelling."""

from typing import Any

# Functions here, which PyTorch also has as methods.
_FUNCTIONS = (
    "abs argsort ceil cos erf exp floor isfinite isinf isnan log log1p log2 logsumexp nonzero prod reciprocal round "
    "rsqrt sign sin sqrt square tan tanh tril triu"
)
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}

# A key is a method ("x.name"), a function ("pn.name"), or else both. A value completes a sentence.
SPELLINGS = {
    **{f"x.{name}": f"write pn.{name}(x)" for name in _FUNCTIONS.split()},
    # Shapes
    "x.view": "write x.reshape(shape)",
    "x.view_as": "write x.reshape(other.shape)",
    "x.reshape_as": "write x.reshape(other.shape)",
    "x.contiguous": "leave it out, as every op takes any layout",
    "x.is_contiguous": "leave it out, as every op takes any layout",
    "x.dim": "write x.ndim",
    "numel": "write x.size",
    "unsqueeze": "write pn.expand_dims(x, axis=0), or x[None]",
    "transpose": "write x.swapaxes(0, 1)",
    "t": "write x.T",
    "pn.permute": "write x.permute(axes)",
    "pn.flatten": "write x.flatten(start, end)",
    "movedim": "write pn.moveaxis(x, source, destination)",
    "x.expand": "write pn.broadcast_to(x, shape)",
    "x.expand_as": "write pn.broadcast_to(x, other.shape)",
    "x.repeat": "write pn.tile(x, repetitions)",
    "repeat_interleave": "write pn.repeat(x, repeats, axis=0)",
    "x.flip": "write pn.flip(x, axis=0)",
    "pn.cat": "write pn.concat(tensors, axis=0)",
    "pn.concatenate": "write pn.concat(tensors, axis=0)",
    "chunk": "write pn.split(x, count, axis=0)",
    "x.split": "write pn.split(x, count, axis=0), which takes the number of pieces and not their length",
    "unbind": "write pn.unstack(x, axis=0)",
    "narrow": "write a slice, as in x[start : start + length]",
    # Dtypes, devices and copies
    "pn.tensor": "write pn.asarray(data)",
    "pn.as_tensor": "write pn.asarray(data)",
    "pn.from_numpy": "write pn.asarray(array)",
    "pn.FloatTensor": "write pn.asarray(data, dtype=pn.float32)",
    "pn.LongTensor": "write pn.asarray(data, dtype=pn.int64)",
    "pn.is_tensor": "write isinstance(x, pn.Tensor)",
    **{
        f"{owner}.{theirs}": f"write {form.format(ours)}"
        for owner, form in (("x", "x.astype(pn.{})"), ("pn", "pn.{}"))
        for theirs, ours in _DTYPES.items()
    },
    "x.bool": "write x.astype(pn.bool)",
    "x.bfloat16": "write x.astype(pn.bfloat16)",
    "x.type": "write x.astype(dtype)",
    "x.type_as": "write x.astype(other.dtype)",
    "x.to": "write x.astype(dtype) or x.to_device(device)",
    "x.cuda": "write x.to_device('opencl'), or nothing, as a new tensor is on the best device already",
    "x.cpu": "write x.to_device('cpu'), or nothing before x.numpy()",
    "x.is_cuda": "write x.device",
    "pn.cuda": "leave it out, as a new tensor is on the best device already; see pn.set_engine and pn.memory_stats",
    "pn.device": "name it by a string, as in x.to_device('opencl')",
    "clone": "write x.copy()",
    "x.new_zeros": "write pn.zeros(shape, dtype=x.dtype, device=x.device)",
    "x.new_ones": "write pn.ones(shape, dtype=x.dtype, device=x.device)",
    "pn.rand_like": "write pn.rand(x.shape, dtype=x.dtype, device=x.device)",
    "pn.randn_like": "write pn.randn(x.shape, dtype=x.dtype, device=x.device)",
    # Writes
    "x.data": "write x.detach() to read it, and under pn.no_grad(), x[...] = value to change it",
    "x.copy_": "write x[...] = other",
    "x.fill_": "write x[...] = value",
    "x.zero_": "write x[...] = 0",
    "x.add_": "write x += other",
    "x.sub_": "write x -= other",
    "x.mul_": "write x *= other",
    "x.div_": "write x /= other",
    "x.clamp_": "write x[...] = pn.clip(x, min, max)",
    "x.masked_fill_": "write x[...] = pn.where(mask, value, x)",
    "x.normal_": "write pn.nn.init.normal_(x, mean, std)",
    "x.uniform_": "write pn.nn.init.uniform_(x, a, b)",
    # Arithmetic and selection
    "x.add": "write x + other",
    "sub": "write x - other",
    "mul": "write x * other",
    "div": "write x / other",
    "neg": "write -x",
    "x.pow": "write x ** exponent",
    "eq": "write x == other",
    "ne": "write x != other",
    "x.matmul": "write x @ other",
    "mm": "write x @ other",
    "bmm": "write x @ other",
    "clamp": "write pn.clip(x, min, max)",
    "masked_fill": "write pn.where(mask, value, x)",
    "gather": "write pn.take_along_axis(x, indices, axis=0)",
    "index_select": "write pn.take(x, indices, axis=0)",
    "cumsum": "write pn.cumulative_sum(x, axis=0)",
    "cumprod": "write pn.cumulative_prod(x, axis=0)",
    "x.std": "write pn.std(x, correction=1)",
    "x.var": "write pn.var(x, correction=1)",
    "norm": "write pn.linalg.vector_norm(x)",
    "x.sort": "write pn.sort(x) for the values, and pn.argsort(x) for the indices",
    "x.topk": "write pn.topk(x, k)",
    "unique": "write pn.unique_values(x)",
    "allclose": "write pn.isclose(x, other).all()",
    **{name: f"write pn.nn.functional.{name}(x)" for name in ("relu", "sigmoid")},
    **{name: f"write pn.nn.functional.{name}(x, dim)" for name in ("softmax", "log_softmax")},
    # Modes
    "pn.compile": "write pn.jit(function)",
    "pn.inference_mode": "write pn.no_grad()",
    "pn.autocast": "build the model under pn.use_precision('mixed_bf16')",
    "pn.autograd": "write pn.grad(function), or pn.custom_vjp for a backward pass of your own",
}


def missing(owner: str, prefix: str, name: str) -> AttributeError:
    """The error for an attribute that `owner` lacks. `prefix` is that of its keys in `SPELLINGS`."""
    spelling = SPELLINGS.get(f"{prefix}.{name}") or SPELLINGS.get(name)
    return AttributeError(f"{owner} has no attribute {name!r}" + f", which is PyTorch's; {spelling}" * bool(spelling))


class Absent:
    """A method of PyTorch's tensors. Reading it raises, so `hasattr` is false."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: object, kind: type | None = None) -> Any:
        raise missing("a tensor", "x", self._name)


class _AbsentData(Absent):
    """`data` is also assigned to. A subclass that has a `__dict__` may keep its own attribute of that name."""

    def __get__(self, tensor: object, kind: type | None = None) -> Any:
        own = getattr(tensor, "__dict__", {})
        return own[self._name] if self._name in own else super().__get__(tensor, kind)

    def __set__(self, tensor: object, value: object) -> None:
        if not hasattr(tensor, "__dict__"):
            raise missing("a tensor", "x", self._name)
        vars(tensor)[self._name] = value


class PyTorchSpellings:
    """The base of `Tensor`, with an `Absent` for each method in `SPELLINGS`.

    A `__getattr__` would be shorter, but CPython does not specialize any attribute read of a class that has one.
    """

    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _METHODS or hasattr(self, name)]


_METHODS = frozenset(key.removeprefix("x.") for key in SPELLINGS if not key.startswith("pn."))
for _name in _METHODS:  # set here, where a type checker does not see them
    setattr(PyTorchSpellings, _name, _AbsentData(_name) if _name == "data" else Absent(_name))
