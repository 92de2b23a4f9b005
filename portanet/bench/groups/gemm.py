"""`float32` matrix products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from portanet.bench.frameworks import CLBlast, Framework
from portanet.bench.kernels import Kernel, Problem, normal
from portanet.bench.rows import Array, Row, Shapes, Target

_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112  # from clblast_c.h


@dataclass(frozen=True)
class _Product:
    """(m, k) @ (k, n), where either may be stored as its transpose."""

    m: int
    k: int
    n: int
    batch: int = 1
    transpose_a: bool = False
    transpose_b: bool = False

    def __str__(self) -> str:
        a = f"({self.k}×{self.m})ᵀ" if self.transpose_a else f"{self.m}×{self.k}"
        b = f"({self.n}×{self.k})ᵀ" if self.transpose_b else f"{self.k}×{self.n}"
        return f"{a} @ {b}" + (f", {self.batch} of them" if self.batch > 1 else "")

    def shape(self, rows: int, columns: int, is_transposed: bool = False) -> tuple[int, ...]:
        matrix = (columns, rows) if is_transposed else (rows, columns)
        return (self.batch, *matrix) if self.batch > 1 else matrix

    def stored(self) -> list[Array]:
        return normal(self.shape(self.m, self.k, self.transpose_a), self.shape(self.k, self.n, self.transpose_b))

    def views(self, a: Any, b: Any) -> tuple[Any, Any]:
        return a.mT if self.transpose_a else a, b.mT if self.transpose_b else b

    def reference(self, a: Array, b: Array) -> Any:
        return np.matmul(*self.views(a, b))


def rows(shapes: Shapes) -> Iterator[Row]:
    square = [Target("portanet", "speed", 0.9, ["numpy"]), Target("portanet", "speed", 4, ["clblast"])]
    for size in dict.fromkeys(shapes.sizes or (512, 1024, 2048, 4096)):
        yield _row(str(size), _Product(size, size, size), square)
    size = shapes.sizes[0] if shapes.sizes else 1024
    small = max(size // 8, 1)
    others = {
        "ragged": _Product(size + 7, size - size // 40 | 1, size + 13),
        "at": _Product(size, size, size, transpose_a=True),
        "bt": _Product(size, size, size, transpose_b=True),
        "vector": _Product(1, 4 * size, 4 * size, transpose_b=True),  # a linear layer, on one example
        "wide": _Product(16, 4 * size, 4 * size),
        "tall": _Product(4 * size, 4 * size, 16),
        "deep": _Product(64, 16 * size, 64),
        "batched": _Product(small, small, small, batch=64),
    }
    for name, product in others.items():
        yield _row(name, product, [Target("portanet", "speed", 0.7, ["numpy"])])


def _row(name: str, product: _Product, targets: list[Target]) -> Row:
    problem = Problem(product.stored, product.reference)
    kernels: dict[str, Kernel] = {"portanet": _portanet, "numpy": _with_out, "torch": _with_out, "clblast": _clblast}
    cases = [problem.case(framework, partial(kernel, product)) for framework, kernel in kernels.items()]
    operations = 2 * product.batch * product.m * product.k * product.n
    return Row(f"gemm-{name}", str(product), cases, targets, operations=operations)


def _portanet(product: _Product, framework: Framework, *stored: Any) -> Callable[[], Any]:
    a, b = product.views(*stored)
    return lambda: a @ b


def _with_out(product: _Product, framework: Framework, *stored: Any) -> Callable[[], Any]:
    a, b = product.views(*stored)
    return partial(framework.module.matmul, a, b, out=a @ b)


def _clblast(product: _Product, framework: CLBlast, a: Any, b: Any) -> Callable[[], Any]:
    from ctypes import byref, c_float, c_size_t, c_void_p

    m, k, n, library = product.m, product.k, product.n, framework.library
    out = framework.put(np.zeros(product.shape(m, n), np.float32))
    is_batched = product.batch > 1

    def matrix(array: Any) -> list[Any]:
        """A buffer, an offset, a row's stride and, in a batch, a matrix's."""
        strides = [array.shape[-1], array.size // product.batch][: 1 + is_batched]
        return [c_void_p(array.data.int_ptr), *map(c_size_t, [0, *strides])]

    forms = [_TRANSPOSED if each else _AS_STORED for each in (product.transpose_a, product.transpose_b)]
    arguments = [_ROW_MAJOR, *forms, *map(c_size_t, (m, n, k)), c_float(1), *matrix(a), *matrix(b), c_float(0)]
    arguments += [*matrix(out), *[c_size_t(product.batch)] * is_batched, byref(c_void_p(framework.queue.int_ptr)), None]
    routine, temporary = library.CLBlastSgemmStridedBatched, None
    if not is_batched:  # it would otherwise allocate room for its padded copies at every call
        routine, needed = library.CLBlastSgemmWithTempBuffer, c_size_t()
        layouts = [each for array in (a, b, out) for each in matrix(array)[1:]]
        library.CLBlastSGemmTempBufferSize(*arguments[:6], *layouts, arguments[-2], byref(needed))
        temporary = framework.put(np.zeros(needed.value + 1, np.uint8))
        arguments.append(c_void_p(temporary.data.int_ptr))

    def multiply(_alive: object = (a, b, temporary)) -> Any:
        if status := routine(*arguments):
            raise RuntimeError(f"CLBlast returned status {status}")
        return out

    return multiply
