"""How a tiled kernel's operands travel from global to local memory: the Python side of `kernels/slab.cl`."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from portanet.dtypes import DType, bfloat16, float16, uint16
from portanet.engines.codegen import KernelWriter, Point, fill
from portanet.engines.opencl.common.dialect import storage_type
from portanet.engines.opencl.common.matmul import Nest, Product
from portanet.engines.opencl.common.source import constants, template
from portanet.engines.opencl.gpu.units import Binding
from portanet.engines.optional_specs import Bound
from portanet.engines.scalar import Operand
from portanet.layout import coalesce

_VECTOR_BYTES = 16  # the widest load
_HALVES = {float16: "half", bfloat16: "bfloat"}


@dataclass(frozen=True)
class Matrix:
    """An operand in global memory, of which `outer` counts the rows if it is an A, and the columns if it is a B.

    The `bounds` and the `shift` are as in `PaddedContractionSpec`, with steps along `outer` and then `depth` alone.
    """

    operand: Operand
    outer: Nest
    depth: Nest
    shift: int = 0
    bounds: Sequence[Bound] = ()

    def coalesced(self) -> "Matrix":
        """Axes that only the other operand kept apart are merged, which lengthens vectors and saves divisions."""
        cut = len(self.outer.shape)
        outer, (outer_strides, *down) = coalesce(
            self.outer.shape, [self.outer.strides, *[each.steps[:cut] for each in self.bounds]]
        )
        depth, (depth_strides, *along) = coalesce(
            self.depth.shape, [self.depth.strides, *[each.steps[cut:] for each in self.bounds]]
        )
        bounds = [each._replace(steps=a + b) for each, a, b in zip(self.bounds, down, along, strict=True)]
        nests = Nest(self.outer.name, outer, outer_strides), Nest(self.depth.name, depth, depth_strides)
        return Matrix(self.operand, *nests, self.shift, bounds)

    def has_vectors(self, length: int, *, along_k: bool) -> bool:
        """Whether it falls into vectors of `length` neighbours, all aligned alike, and none across an edge."""
        along, across = (self.depth, self.outer) if along_k else (self.outer, self.depth)
        last_axis = -1 if along_k else len(self.outer.shape) - 1
        crosses_an_edge = length > 1 and any(bound.steps[last_axis] for bound in self.bounds)
        multiples = along.shape[-1], self.shift, *along.strides[:-1], *across.strides
        return along.strides[-1] == 1 and not crosses_an_edge and all(each % length == 0 for each in multiples)


class Slab:
    """`outer` × `depth` elements of a matrix, which a group moves at a time. Its macros begin with `name`."""

    def __init__(self, name: str, matrix: Matrix, outer: int, depth: int, binding: Binding) -> None:
        self._name, self._matrix, self._outer, self._depth, self._binding = name, matrix, outer, depth, binding
        widest = _VECTOR_BYTES // binding.element.itemsize
        can_load_along_k = outer.bit_count() == 1  # the work-items are spread over a power of two of lines
        choices = [
            (width, along_k)
            for width in (widest, 1)
            for along_k in (True, False)
            if (can_load_along_k or not along_k) and (depth if along_k else outer) % width == 0
            if matrix.has_vectors(width, along_k=along_k)
        ]
        is_k_nearer = abs(matrix.depth.strides[-1]) < abs(matrix.outer.strides[-1])
        self._width, self._loads_along_k = next(iter(choices), (1, can_load_along_k and is_k_nearer))
        wanted = binding.unit.reads_along
        self._is_k_major = self._loads_along_k if wanted == "either" else wanted == "depth"
        # Padding spreads the lines over the banks, and keeps them aligned for the unit's reads.
        self._line_step = (depth if self._is_k_major else outer) + max(widest, 4)
        self.size = self._line_step * (outer if self._is_k_major else depth)
        self.nbytes = self.size * binding.element.itemsize

    def loads(self, group: int) -> int:
        """The vectors that each work-item moves."""
        return -(-self._outer * self._depth // (self._width * group))

    def declare(
        self, writer: KernelWriter, batch: Sequence[str], group: int, limits: tuple[str, str], most_loads: int
    ) -> list[str]:
        """`limits` are the first outer index and the first k that lie outside the matrix.

        The registers have room for `most_loads` vectors. A slab of more is not fetched ahead.
        """
        lines, length = (self._outer, self._depth) if self._loads_along_k else (self._depth, self._outer)
        fits = self.loads(group) <= most_loads
        # A transposing write has many lanes on one bank, unless they take several lines.
        most_per_line = group if self._is_k_major == self._loads_along_k else 4 if self._width > 1 else 8
        geometry = {
            "SLAB": self._depth,
            "SIZE": self.size,
            "VECTOR": self._width,
            "VECTORS": lines * length // self._width,
            "LOADS_ALONG_K": self._loads_along_k,
            "LINES": lines,
            "ITEMS_PER_LINE": gcd(length // self._width, most_per_line),
            "LOADS": self.loads(group) if fits else 0,
            "OUTER_STEP": self._line_step if self._is_k_major else 1,
            "K_STEP": 1 if self._is_k_major else self._line_step,
        }
        conditions, reading = self._reading(writer, batch)
        return fill(
            template("gpu/slab"),
            x=self._name,
            constants=constants(**{f"{self._name}_{key}": value for key, value in geometry.items()}),
            has=" & ".join([f"(outer < {limits[0]})", f"(k < {limits[1]})", *conditions]),
            spread=self._spread(),
            **reading,
        ).splitlines()

    def _locate(self, writer: KernelWriter) -> tuple[str, list[str]]:
        """The offset of the element at `(outer, k)`, and the conditions for it not to be padding."""
        matrix, name = self._matrix, self._name
        digits = [*_digits(writer, matrix.outer, "outer"), *_digits(writer, matrix.depth, "k")]

        def dot(label: str, start: int, steps: Sequence[int], *, keeps_zeros: bool = False) -> str:
            terms = [
                digit if step == 1 else f"{digit} * {writer.size(f'{name}_{label}_step{axis}', step)}"
                for axis, (digit, step) in enumerate(zip(digits, steps, strict=True))
                if step or keeps_zeros
            ]
            return (
                " + ".join([*([writer.size(f"{name}_{label}_start", start)] if matrix.bounds else []), *terms]) or "0"
            )

        conditions = []
        for at, (start, steps, length) in enumerate(matrix.bounds):
            place = dot(f"bound{at}", start, steps)
            conditions += [f"({place} >= 0)", f"({place} < {writer.size(f'{name}_bound{at}_length', length)})"]
        return dot("place", matrix.shift, matrix.outer.strides + matrix.depth.strides, keeps_zeros=True), conditions

    def _reading(self, writer: KernelWriter, batch: Sequence[str]) -> tuple[list[str], dict[str, object]]:
        """The conditions for an element not to be padding, and the parts of the template that read a vector.

        That waits in registers as the words that were read, since unpacking halves would wait for them.
        """
        binding, operand, count, name = self._binding, self._matrix.operand, self._width, self._name
        dtype, (offset, conditions) = operand.dtype, self._locate(writer)
        stored, (whole, bits) = _stored(dtype), _as_words(dtype, count)
        if binding.unit.is_matrix_unit:
            vector, convert = bits, "(bits)"
        else:
            vector = _vector(storage_type(binding.number), count)
            convert = writer.dialect(count).convert(f"as_{whole}(bits)", dtype.arithmetic, binding.number)
            if dtype in _HALVES:
                convert = f"from_{_vector(_HALVES[dtype], count)}({convert})"
        matrices = Operand(operand.slot, dtype, (*operand.strides[: len(batch)], 0))
        start, address = writer.address(matrices, Point([*batch, "0"])), f"({name}_start + {name}_OFFSET(outer, k))"
        return conditions, {
            "reads": [
                f"__global const {stored} *{name}_start = (__global const {stored} *)({start});",
                f"#define {name}_OFFSET(outer, k) ({offset})",
            ],
            "is_aligned": f"(size_t){name}_start % sizeof({bits}) == 0",
            "read": f"as_{bits}(({whole})({', '.join(f'{address}[{at}]' for at in range(count))}))",
            "read_aligned": f"*(__global const {bits} *){address}",
            "bits": bits,
            "vector": vector,
            "convert": convert,
        }

    def _spread(self) -> str:
        """The statements that write a vector's elements to local memory one by one."""
        binding, count = self._binding, self._width
        elements = f"as_{_vector('ushort', count)}(vector)" if binding.unit.is_matrix_unit else "vector"
        return " ".join(f"place[{at} * apart] = {elements}{f'.s{at}' * (count > 1)};" for at in range(count))


class QuantizedSlab(Slab):
    """The B of a quantized product. It is decoded as it is fetched, into the type that the unit multiplies."""

    def __init__(self, product: Product, outer: int, depth: int, binding: Binding) -> None:
        self._product = product
        # It falls into vectors as the dense matrix that it stands for would.
        strides = (product.depth, 1) if product.b_is_k_major else (1, product.columns)
        nests = Nest("b_columns", (product.columns,), strides[:1]), Nest("b_depth", (product.depth,), strides[1:])
        super().__init__("b", Matrix(product.spec.b, *nests), outer, depth, binding)

    def _reading(self, writer: KernelWriter, batch: Sequence[str]) -> tuple[list[str], dict[str, object]]:
        count, dtype = self._width, self._product.spec.a.dtype
        vector, read = _vector(storage_type(self._binding.number), count), "b_DECODE(k, outer)"
        if self._binding.unit.is_matrix_unit:
            vector = _as_words(dtype, count)[1]
            read = f"as_{vector}(to_{_vector(_HALVES[dtype], count)}({read}))"
        reads = [f"#define b_DECODE(k, column) ({self._product.load_b(count)})"]
        types = {"bits": vector, "vector": vector, "convert": "(bits)"}
        return [], {"reads": reads, "is_aligned": "true", "read": read, "read_aligned": read, **types}


def _stored(dtype: DType) -> str:
    return storage_type(uint16 if dtype in _HALVES else dtype)


def _as_words(dtype: DType, count: int) -> tuple[str, str]:
    """The type of a vector of stored elements, and one of the same size that has no element smaller than a word."""
    whole, words = _vector(_stored(dtype), count), count * dtype.itemsize // 4
    return whole, _vector("uint", words) if dtype.itemsize < 4 and words else whole


def _digits(writer: KernelWriter, nest: Nest, index: str) -> list[str]:
    """An index's coordinates in a nest. GPUs have no instruction that divides, so it is multiplied by reciprocals."""
    digits = []
    for axis in reversed(range(1, len(nest.shape))):
        length, shift = nest.shape[axis], (nest.shape[axis] - 1).bit_length() - 1
        count = writer.size(f"{nest.name}_count{axis}", length)
        if prod(nest.shape) >> 31:
            above = f"({index} / {count})"
        else:
            reciprocal = writer.size(f"{nest.name}_reciprocal{axis}", -(-(1 << 32 + shift) // length))
            above = f"DIVIDED({index}, {reciprocal}, {writer.size(f'{nest.name}_shift{axis}', shift)})"
        digits.append(f"({index} - {above} * {count})")
        index = above
    return [index, *reversed(digits)]


def _vector(scalar: str, count: int) -> str:
    return f"{scalar}{count}" if count > 1 else scalar
