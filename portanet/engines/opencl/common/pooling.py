"""Pooling, window by window, and its gradients, for each element of the image."""

from math import gcd

from portanet.dtypes import int32
from portanet.engines.axis_specs import (
    AveragePoolGradientSpec,
    AveragePoolSpec,
    MaxPoolGradientSpec,
    MaxPoolSpec,
    PoolSpec,
)
from portanet.engines.codegen import KernelWriter, Point, Schedule, fill
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import KernelSource, template
from portanet.engines.specs import identity
from portanet.layout import Layout

FAMILIES = MaxPoolSpec, MaxPoolGradientSpec, AveragePoolSpec, AveragePoolGradientSpec


def kernel(schedule: Schedule[KernelSource], spec: PoolSpec, *, vectorize: bool) -> KernelSource:
    """With `vectorize`, a vector holds several channels, if those are last in memory."""
    is_gradient = isinstance(spec, MaxPoolGradientSpec | AveragePoolGradientSpec)
    result = Layout(spec.shape, spec.images.strides) if is_gradient else Layout(spec.pooled_shape, spec.pooled.strides)
    order = tuple(sorted(result.order, key=lambda axis: result.shape[axis] > 1))  # work-items follow memory
    dtype = spec.images.dtype.arithmetic

    def body(writer: KernelWriter, point: Point) -> list[str]:
        image, channel, row, column = (point.coordinates[order.index(axis)] for axis in range(4))
        element, window = (
            Point([image, channel, *place], point.lanes, order[-1]) for place in (("y", "x"), ("v", "u"))
        )
        dialect, sizes = writer.dialect(point.lanes), {"height": spec.shape[2], "width": spec.shape[3]}
        for name, each in ("y", spec.down), ("x", spec.across):
            sizes |= {f"{name}_{field}": value for field, value in each._asdict().items()}
            if is_gradient:
                common = gcd(each.stride, each.dilation)
                sizes |= {f"{name}_taps_apart": each.stride // common, f"{name}_windows_apart": each.dilation // common}
        parts: dict[str, object]
        match spec:
            case MaxPoolSpec(winners=winners):
                name = "common/pool_max"
                parts = {
                    "lowest": dialect.literal(identity("maximum", dtype), dtype),
                    "integer": dialect.type(int32),
                    "store_winner": writer.store(winners, window, dialect.convert("winner", int32, winners.dtype))
                    if winners
                    else [],
                }
            case AveragePoolSpec():
                name, parts = "common/pool_average", {"divisor": _divisor(writer, spec)}
            case MaxPoolGradientSpec(winners=winners):
                has_won = (
                    f"{dialect.convert(writer.load(winners, window), winners.dtype, int32)} == (int)(i * x_taps + j)"
                )
                name, parts = "common/pool_gradient", {"share": f"{has_won} ? {writer.load(spec.pooled, window)} : 0"}
            case AveragePoolGradientSpec():
                share = f"{writer.load(spec.pooled, window)} / {_divisor(writer, spec)}"
                name, parts = "common/pool_gradient", {"share": share}
        if is_gradient:
            parts["store"] = writer.store(spec.images, element, "result")
        else:
            parts |= {"tap": writer.load(spec.images, element), "store": writer.store(spec.pooled, window, "result")}
        number = dialect.type(dtype)
        return fill(
            template(name), number=number, sizes=declare(writer, **sizes), row=row, column=column, **parts
        ).splitlines()

    vectorize &= order[-1] == 1 and dtype.itemsize == 4  # the kernels' masks are of `int`
    return schedule.for_each(spec, result.permute(order).shape, body, vectorize=vectorize, cost=spec.down.taps)


def _divisor(writer: KernelWriter, spec: AveragePoolSpec | AveragePoolGradientSpec) -> str:
    """What the sum of window (v, u) is divided by."""
    if spec.divisor is not None:
        return writer.dialect().literal(spec.divisor, spec.images.dtype.arithmetic)

    def count(axis: str, window: str, length: str) -> str:
        first, margin = f"{window} * {axis}_stride - {axis}_padding", f"{axis}_padding"
        if spec.counts_padding:
            return f"min({axis}_taps, {length} + {margin} - ({first}))"
        return f"(min({first} + {axis}_taps, {length}) - max({first}, (index_t)0))"

    return f"(number)({count('y', 'v', 'height')} * {count('x', 'u', 'width')})"
