"""Chooses the tiles of FlashAttention, which `kernels/attention_common.cl` explains, and fills its kernels in."""

from math import inf, prod
from typing import NamedTuple

from portanet.dtypes import bfloat16, bool_, float16, uint32
from portanet.engines.codegen import KernelWriter, Point, fill, unravel
from portanet.engines.opencl.common.attention import AnyAttentionSpec, undropped
from portanet.engines.opencl.common.matmul import Nest
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.opencl.gpu.slabs import Matrix, Slab
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.optional_specs import Attention, AttentionDropoutSpec, AttentionGradientSpec, AttentionSpec
from portanet.engines.scalar import Operand
from portanet.engines.tuning import Case
from portanet.layout import round_up

_SHALLOW = 64  # the deepest head that takes the "shallow" tiles of `tuned.toml`
_MOST_LOADS = 8  # of one operand, the loads of a work-item that wait in registers


class AttentionTiles(NamedTuple):
    """In `tuned.toml`, all are powers of two."""

    warps: int  # in a work-group
    warp_rows: int  # of the scores, for each warp
    block_n: int  # the columns of a tile of scores
    slab: int  # how much of a product's depth is in local memory at once
    chunk: int  # the most columns of a result that a group makes

    @property
    def block_m(self) -> int:
        return self.warps * self.warp_rows


def kernels(gpu: GpuTarget, spec: AnyAttentionSpec) -> list[KernelSource]:
    plain = undropped(spec)
    if isinstance(plain, AttentionSpec):
        return [_GpuAttentionWriter(gpu, spec, "forward").forward(plain)]
    return [_GpuAttentionWriter(gpu, spec, side).gradient(plain) for side in ("queries", "keys")]


class _GpuAttentionWriter:
    """The "forward" kernel, or the gradient's kernel whose M side is the "queries" or the "keys"."""

    def __init__(self, gpu: GpuTarget, spec: AnyAttentionSpec, role: str) -> None:
        self._gpu, self._spec, self._given, self._role = gpu, spec, spec.attention, role
        given = self._given
        self._writer = gpu.writer(spec)
        self._binding = gpu.binding(given.query.dtype, given.query.dtype.arithmetic)
        self._unravel_batch, self._batch = unravel(self._writer, "batch", given.batch, "batch")
        self._m_count, self._n_count = (given.keys, given.queries) if role == "keys" else (given.queries, given.keys)
        self._width = {"forward": given.value_depth, "queries": given.depth}.get(
            role, max(given.depth, given.value_depth)
        )
        self._tiles = tiles = self._fitted()
        assert tiles.warp_rows * tiles.block_n <= 64 * self._binding.unit.warp, "a lane's dropout mask has 64 bits"

    def forward(self, spec: AttentionSpec) -> KernelSource:
        row = self._at("row")
        return self._finish(
            "forward",
            store=self._writer.store(spec.out, self._at("row", "d"), "result")[0],
            store_statistics=self._writer.store(spec.peaks, row, "safe_max")
            + self._writer.store(spec.shares, row, "inverse_sum"),
        )

    def gradient(self, spec: AttentionGradientSpec) -> KernelSource:
        writer, row, place, m_is_keys = self._writer, self._at("row"), self._at("row", "d"), self._role == "keys"
        return self._finish(
            "gradient",
            safe_max=writer.load(spec.peaks, row),
            inverse_sum=writer.load(spec.shares, row),
            delta=writer.load(spec.dots, row),
            is_float16=int(self._binding.element is float16),
            store_qk=writer.store(spec.key_grad if m_is_keys else spec.query_grad, place, "qk_result")[0],
            store_value=writer.store(spec.value_grad, place, "value_result")[0] if m_is_keys else "{}",
        )

    def _finish(self, name: str, **parts: object) -> KernelSource:
        tiles, group = self._tiles, self._tiles.warps * self._binding.unit.warp
        slabs = self._slabs(tiles)
        m_size, n_size = self._tile_sizes(tiles)
        text = fill(
            template(f"gpu/attention_{name}"),
            common=self._binding.preamble(group) + self._common(),
            slabs=[
                line
                for slab, limits in slabs.values()
                for line in slab.declare(self._writer, self._batch, group, limits, _MOST_LOADS)
            ],
            m_size=m_size,
            n_size=n_size,
            **parts,
        )
        blocks = prod(self._given.batch) * -(-self._m_count // tiles.block_m)
        groups = blocks, -(-self._width // tiles.chunk)
        return self._gpu.finish(self._spec, self._writer, text.splitlines(), groups, group, self._binding)

    def _common(self) -> list[str]:
        given, writer, tiles, unit, spec = self._given, self._writer, self._tiles, self._binding.unit, self._spec
        dropout_scale, is_kept = 1.0, "true"
        if isinstance(spec, AttentionDropoutSpec):
            key = ", ".join(writer.load(spec.key, Point([word])) for word in "01")
            threshold = writer.dialect().literal(spec.threshold, uint32)
            dropout_scale, is_kept = spec.scale, f"threefry((uint2)({key}), place, place >> 32) >= {threshold}"
        is_bfloat, pair = self._binding.element is bfloat16, "(float2)(rest[0], rest[1])"
        return fill(
            template("gpu/attention_common"),
            constants=constants(
                BLOCK_M=tiles.block_m,
                BLOCK_N=tiles.block_n,
                DOWN=tiles.warp_rows // unit.rows,
                CHUNK=tiles.chunk,
                DEPTH=given.depth,
                VALUE_DEPTH=given.value_depth,
                WEIGHT_SLAB=self._weight_slab(tiles),
                M_IS_RESIDENT=self._m_is_resident(tiles),
                M_IS_KEYS=self._role == "keys",
                CAUSAL=given.is_causal,
                HAS_MASK=given.mask is not None,
                DROPOUT=isinstance(spec, AttentionDropoutSpec),
            ),
            exp="native_exp" if unit.is_matrix_unit and not unit.is_emulated else "exp",
            scale=writer.dialect().literal(given.scale, self._binding.number),
            queries=writer.size("query_count", given.queries),
            keys=writer.size("key_count", given.keys),
            heads=writer.size("head_count", prod(given.batch)),
            unravel_batch=self._unravel_batch,
            shift=causal_shift(given, writer, self._batch),
            bias=bias(given, writer, self._batch),
            dropout_scale=writer.dialect().literal(dropout_scale, self._binding.number),
            is_kept=is_kept,
            is_matrix_unit=int(unit.is_matrix_unit),
            half="bfloat" if is_bfloat else "half",
            pieces=3 if is_bfloat else 2,  # three truncations take a float's 24 bits exactly
            narrow=f"convert_ushort2(as_uint2({pair}) >> 16)" if is_bfloat else f"to_half2({pair})",
        ).splitlines()

    def _slabs(self, tiles: AttentionTiles) -> dict[str, tuple[Slab, tuple[str, str]]]:
        """Each operand's slab and limits, by its name in the kernel."""
        given, plain, slabs = self._given, undropped(self._spec), {}

        def add(name: str, operand: Operand, side: str, width: int, *, is_weighted: bool = False) -> None:
            """The product sums along the matrix's width, as for a score, or if it `is_weighted`, over its rows."""
            length = self._m_count if side == "m_count" else self._n_count
            rows, columns = Nest(name, (length,), operand.strides[-2:-1]), Nest(name, (width,), operand.strides[-1:])
            if is_weighted:
                shape = tiles.chunk, self._weight_slab(tiles)
                matrix, limits = Matrix(operand, columns, rows), (str(width), side)
            else:
                shape = tiles.block_m if side == "m_count" else tiles.block_n, self._slab_along(width, tiles)
                matrix, limits = Matrix(operand, rows, columns), (side, str(width))
            slabs[name] = Slab(name, matrix, *shape, self._binding), limits

        if isinstance(plain, AttentionSpec):
            add("query", given.query, "m_count", given.depth)
            add("key", given.key, "n_count", given.depth)
            add("value", given.value, "n_count", given.value_depth, is_weighted=True)
            return slabs
        pairs = ("qk", given.query, given.key, given.depth), ("vo", plain.grad, given.value, given.value_depth)
        for name, of_queries, of_keys, width in pairs:
            m, n = (of_keys, of_queries) if self._role == "keys" else (of_queries, of_keys)
            add(f"m_{name}", m, "m_count", width)
            add(f"n_{name}", n, "n_count", width)
            add(f"n_{name}_chunk", n, "n_count", width, is_weighted=True)
        return slabs

    def _fitted(self) -> AttentionTiles:
        """The tuned tiles, shrunk to fit the heads and the device."""
        gpu, unit, given = self._gpu, self._binding.unit, self._given
        shape = f"{self._role}, {'shallow' if max(given.depth, given.value_depth) <= _SHALLOW else 'deep'}"
        tiles = gpu.tuned(AttentionTiles, Case.of(unit.is_matrix_unit, shape))
        if unit.warp == 1:  # the tuned tiles are for 32 lanes, and would not fit one lane's registers
            tiles = AttentionTiles(
                warps=16, warp_rows=unit.rows, block_n=2 * unit.columns, slab=4, chunk=4 * unit.columns
            )
        elif self._binding.number.itemsize > 4:  # each sum takes two registers
            tiles = tiles._replace(warp_rows=unit.rows, block_n=unit.columns, slab=16, chunk=2 * unit.columns)
        chunks = -(-self._width // tiles.chunk)
        tiles = tiles._replace(
            warps=min(tiles.warps, gpu.group_size // unit.warp),
            warp_rows=max(tiles.warp_rows, unit.rows),  # one vendor's units may differ
            chunk=round_up(-(-self._width // chunks), unit.columns),  # equal chunks, so that none is nearly empty
        )
        blocks = prod(given.batch) * -(-self._m_count // tiles.block_m)
        # Smaller blocks, where there are too few to fill the device, or half of one would be padding.
        m_count, n_count = (inf, inf) if self._spec.sizes_vary else (self._m_count, self._n_count)
        if blocks < gpu.multiprocessors or 2 * m_count <= tiles.block_m:
            tiles = tiles._replace(warp_rows=unit.rows)
        while tiles.warps > 1 and 2 * m_count <= tiles.block_m:
            tiles = tiles._replace(warps=tiles.warps // 2)
        if n_count <= tiles.block_n // 2:
            tiles = tiles._replace(block_n=max(tiles.block_n // 2, unit.columns))
        least = {
            "slab": max(unit.depth, 4),
            "warp_rows": unit.rows,
            "block_n": unit.columns,
            "chunk": unit.columns,
            "warps": 1,
        }
        while self._local_bytes(tiles) > gpu.local_memory:  # halve whichever frees the most
            halved = [
                tiles._replace(**{name: round_up(getattr(tiles, name) // 2, each)})
                for name, each in least.items()
                if getattr(tiles, name) > each
            ]
            if not halved:
                break
            tiles = min(halved, key=self._local_bytes)
        return tiles

    def _slab_along(self, width: int, tiles: AttentionTiles) -> int:
        """The deepest slab that leaves little of the last one empty."""
        padded = round_up(width, max(self._binding.unit.depth, 8))
        return min(tiles.slab, padded & -padded)

    def _weight_slab(self, tiles: AttentionTiles) -> int:
        return min(max(tiles.slab, self._binding.unit.columns), tiles.block_n)

    def _m_is_resident(self, tiles: AttentionTiles) -> bool:
        """The M side stays in local memory if one slab holds it, and no weights are staged in its place."""
        widths = [self._given.depth] + [self._given.value_depth] * (self._role != "forward")
        return self._binding.unit.is_matrix_unit and all(each <= self._slab_along(each, tiles) for each in widths)

    def _tile_sizes(self, tiles: AttentionTiles) -> tuple[int, int]:
        """The elements of local memory for the M side, and for the N side."""
        slabs = self._slabs(tiles).values()
        m_sizes, n_sizes = ([slab.size for slab, limits in slabs if side in limits] for side in ("m_count", "n_count"))
        if not self._binding.unit.is_matrix_unit:
            m_sizes.append(self._weight_slab(tiles) * (tiles.block_m + 4))
        return max(m_sizes), max(n_sizes)

    def _local_bytes(self, tiles: AttentionTiles) -> int:
        binding, (m_size, n_size) = self._binding, self._tile_sizes(tiles)
        m_size *= 2 if self._role != "forward" and self._m_is_resident(tiles) else 1
        statistics = 3 * {"forward": 0, "queries": tiles.block_m, "keys": tiles.block_n}[self._role]
        for_rows = (statistics + tiles.block_m * binding.unit.lanes_across) * binding.number.itemsize
        exchange, for_alignment = binding.exchange_bytes(tiles.warps * binding.unit.warp), 256
        return (m_size + n_size) * binding.element.itemsize + for_rows + exchange + for_alignment

    def _at(self, *coordinates: str) -> Point:
        return Point([*self._batch, *coordinates])


def causal_shift(given: Attention, writer: KernelWriter, batch: list[str]) -> str:
    """How far the causal mask is moved, clamped to where nothing more changes, so that no index overflows."""
    if given.query_start is None:
        return "0"
    return f"(index_t)clamp({writer.load(given.query_start, Point([*batch, '0', '0']))}, -(long)queries, (long)keys)"


def bias(given: Attention, writer: KernelWriter, batch: list[str]) -> str:
    """What the mask adds to the score of `query` and `key`."""
    if given.mask is None:
        return "0"
    element = writer.load(given.mask, Point([*batch, "query", "key"]))
    return f"({element} ? 0 : masked)" if given.mask.dtype is bool_ else f"(number){element}"
