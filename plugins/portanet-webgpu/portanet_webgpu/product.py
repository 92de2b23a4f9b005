"""Chooses the tiles of `shaders/product.wgsl`, which explains them, and fills it in."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple, TypeAlias

import portanet as pn
from portanet.engines import ContractionSpec, MatmulSpec, Operand, PaddedContractionSpec, ScalarProgram
from portanet.engines.codegen import KernelWriter, Point, fill, nests_of, round_up, unravel
from portanet_webgpu.adapters import Limits
from portanet_webgpu.dialect import register_type
from portanet_webgpu.library import template
from portanet_webgpu.shader import Shader, shader

TiledSpec: TypeAlias = MatmulSpec | ContractionSpec | PaddedContractionSpec

_LONGEST_SLAB = 32
_SHORTEST_PART = 512
_LONGEST_PART = 16384  # Mesa's lavapipe leaves every loop once a shader has made 65,535 turns in all


class Side(NamedTuple):
    """A tile's rows or columns: so many work-items, each with so many quads."""

    items: int
    quads: int

    @property
    def length(self) -> int:
        return 4 * self.quads * self.items


_SIDES = Side(16, 2), Side(8, 2), Side(8, 1)


class TiledProduct:
    def __init__(self, spec: TiledSpec, limits: Limits, multiprocessors: int) -> None:
        self._spec, self._nests = spec, nests_of(spec)
        *self._batch, self._rows, self._columns = spec.epilogue.shape
        self._depth = prod(self._nests[1])
        # Integers wrap, so the low bits of a wider sum are right.
        self._dtype = spec.dtype if spec.dtype.itemsize >= 4 else pn.int32

        # The largest tiles that waste little on padding, and that leave no multiprocessor idle.
        for sides in (_SIDES[at:] for at in range(len(_SIDES))):
            self._down, self._across = (_fitting(sides, length) for length in (self._rows, self._columns))
            is_enough = self._tiles * max(self._depth // _SHORTEST_PART, 1) >= multiprocessors
            if is_enough and self._group_size <= limits.group_size:
                break
        staged = (self._down.length + self._across.length) * self._dtype.itemsize
        self._slab = min(_LONGEST_SLAB, 1 << (limits.max_compute_workgroup_storage_size // staged).bit_length() - 1)
        parts = max(min(multiprocessors // self._tiles, self._depth // _SHORTEST_PART), 1)
        self._span = min(round_up(-(-self._depth // parts), self._slab), _LONGEST_PART)

    @property
    def parts(self) -> int:
        return -(-self._depth // self._span)

    def kernel(self, writer: KernelWriter, epilogue: ScalarProgram) -> Shader:
        down, across, dialect = self._down, self._across, writer.dialect()
        rows, quads = range(4 * down.quads), range(across.quads)
        sums = {(row, quad): f"sums{row}_{quad}" for row, quad in product(rows, quads)}
        locate_batch, batch = unravel(writer, "batch", tuple(self._batch), "batch")
        point = Point([*batch, "row", "column", *(["part"] if self.parts > 1 else [])], axis=len(batch) + 1)
        total = dialect.convert("total", self._dtype, self._spec.dtype)
        constants = {
            "ITEMS_DOWN": down.items,
            "QUADS_DOWN": down.quads,
            "ITEMS_ACROSS": across.items,
            "QUADS_ACROSS": across.quads,
            "SLAB": self._slab,
        }
        text = fill(
            template("product"),
            constants=[f"const {name} = {value};" for name, value in constants.items()],
            rows=writer.size("rows", self._rows),
            columns=writer.size("columns", self._columns),
            depth=writer.size("depth", self._depth),
            span=writer.size("span", self._span),
            declare_sums=[f"var {each} = vec4<{register_type(self._dtype)}>();" for each in sums.values()],
            add_products=[
                *[f"let a{quad} = a_slab[a_first + {quad} * ITEMS_DOWN];" for quad in range(down.quads)],
                *[f"let b{quad} = b_slab[b_first + {quad} * ITEMS_ACROSS];" for quad in quads],
                *[f"{each} += a{row // 4}[{row % 4}] * b{quad};" for (row, quad), each in sums.items()],
            ],
            sums=", ".join(sums.values()),
            locate_batch=locate_batch,
            epilogue=writer.run(epilogue, point, accumulator=total)[0],
        )
        slabs = [self._slab_of(writer, "a", self._spec.a, down), self._slab_of(writer, "b", self._spec.b, across)]
        return shader(
            self._spec,
            writer,
            text.splitlines(),
            groups=(self._tiles, self.parts),
            group_size=self._group_size,
            declarations=slabs,
        )

    def _slab_of(self, writer: KernelWriter, name: str, operand: Operand, side: Side) -> str:
        (rows, depth, columns), quads = self._nests, side.items * side.quads
        outer_shape = rows if name == "a" else columns
        locate_batch, batch = unravel(writer, "batch", tuple(self._batch), "batch")
        locate_outer, outer = unravel(writer, "outer", outer_shape, f"{name}_outer")
        locate_k, k = unravel(writer, "k", depth, "k")
        coordinates = batch + (outer + k if name == "a" else k + outer)
        stride = dict(zip(coordinates, operand.strides, strict=True))
        is_k_major = abs(stride[k[-1]]) == 1
        checks = [f"outer < {writer.size(f'{name}_outer_count', prod(outer_shape))}", "k < stop"]
        if name == "a" and isinstance(self._spec, PaddedContractionSpec):
            for number, (start, steps, length) in enumerate(self._spec.bounds):
                pairs = [(each, step) for each, step in zip(coordinates, steps, strict=True) if step]
                terms = [f"{each} * {writer.size(f'bound{number}_step_{each}', step)}" for each, step in pairs]
                locate_k.append(f"let place{number} = {' + '.join([writer.size(f'bound{number}', start), *terms])};")
                checks += [f"place{number} >= 0", f"place{number} < {writer.size(f'bound{number}_length', length)}"]
            operand = replace(operand, strides=(*operand.strides, 1))
            coordinates.append(writer.size("shift", self._spec.shift))
        return fill(
            template("slab"),
            name=name,
            number=register_type(self._dtype),
            quads=quads,
            slab=self._slab,
            group_size=self._group_size,
            locate=locate_batch + locate_outer + locate_k,
            is_inside=" & ".join(f"({each})" for each in checks),
            load=writer.dialect().convert(writer.load(operand, Point(coordinates)), self._spec.dtype, self._dtype),
            quad=f"at / {self._slab}" if is_k_major else f"at % {quads}",
            k=f"at % {self._slab}" if is_k_major else f"at / {quads}",
        )

    @property
    def _tiles(self) -> int:
        return prod(self._batch) * -(-self._rows // self._down.length) * -(-self._columns // self._across.length)

    @property
    def _group_size(self) -> int:
        return self._down.items * self._across.items


def _fitting(sides: tuple[Side, ...], length: int) -> Side:
    return next((side for side in sides if round_up(length, side.length) <= 1.34 * length), sides[-1])
