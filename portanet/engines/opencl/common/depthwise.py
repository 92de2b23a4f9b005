"""Fills `kernels/depthwise.cl`, which explains the strips and the runs."""

from portanet.engines.codegen import Body, KernelWriter, Point, fill
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import constants, template
from portanet.engines.optional_specs import DepthwiseSpec
from portanet.engines.scalar import Load, Store
from portanet.layout import Shape

_LONGEST_RUN = 11  # the pixels of a longer one would not stay in registers


def loop(spec: DepthwiseSpec, strip: int, *, prefetches: bool = False) -> tuple[Shape, Body]:
    """A point for each channel of each strip of so many windows, or for a gradient, of each run in each band."""
    (count, height, width, channels), down, across = spec.images, spec.down, spec.across
    run = max(each for each in range(1, _LONGEST_RUN + 1) if across.taps % each == 0) if across.dilation == 1 else 1
    sizes = {"count": count, "height": height, "width": width, "band": spec.band or 0}
    for name, sliding in ("y", down), ("x", across):
        sizes |= {f"{name}_{field}": value for field, value in sliding._asdict().items()}
    b_place: tuple[str, ...]
    if spec.band:
        name, b_place = "common/depthwise_gradient", ("image", "v", "(first + u)")
        shape = -(-count * down.windows // spec.band), down.taps, across.taps // run
    else:
        name, b_place = "common/depthwise_forward", ("i", "(run + j)")
        shape = count, down.windows, -(-across.windows // strip)
    arrays = [step.operand for step in spec.epilogue.instructions if isinstance(step, Load | Store)]
    prefetched = [each for each in arrays if prefetches and each.strides[-2]]

    def body(writer: KernelWriter, point: Point) -> list[str]:
        *batch, outer, middle, inner, channel = point.coordinates

        def at(*place: str) -> Point:
            return Point([*batch, *place, channel], point.lanes)

        sums = fill(
            template(name),
            outer=outer,
            middle=middle,
            inner=inner,
            pixel_address=writer.address(spec.a, at("image", "y", "x")),
            b=writer.load(spec.b, at(*b_place)),
            epilogue=writer.run(spec.epilogue, at("row"), accumulator="sums[at]")[0],
            prefetch_results=[f"NEAR_PREFETCH({writer.address(each, at('(row + STRIP)'))});" for each in prefetched],
        )
        return fill(
            template("common/depthwise"),
            number=writer.dialect(point.lanes).type(spec.dtype),
            constants=constants(STRIP=strip, RUN=run, STRIDE=across.stride, PREFETCHES=prefetches),
            sizes=declare(writer, **sizes),
            pixel=writer.load(spec.a, at("image", "y", "x")),
            sums=sums.splitlines(),
        ).splitlines()

    return (*spec.epilogue.shape[:-2], *shape, channels), body
