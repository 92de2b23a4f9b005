"""Fills `kernels/lu.cl`."""

from portanet.engines.codegen import Body, KernelWriter, Point, fill
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import template
from portanet.engines.optional_specs import LuSpec

_LANES = 8  # columns are short, and what wider vectors left over would go singly


def factor_panel(spec: LuSpec) -> Body:
    def body(writer: KernelWriter, point: Point) -> list[str]:
        (batch,), (_, rows, columns) = point.coordinates, spec.shape
        return fill(
            template("cpu/lu"),
            column=writer.address(spec.out, Point([batch, "0", "(j)"]), is_written=True),
            number=writer.dialect().type(spec.a.dtype),
            sizes=declare(writer, rows=rows, columns=columns),
            order=writer.address(spec.order, Point([batch, "0"]), is_written=True),
            a_in_order=writer.load(spec.a, Point([batch, "order[i]", "j"])),
            lanes=_LANES,
            store_parity=writer.store(spec.parity, point, "parity"),
        ).splitlines()

    return body
