"""Fills in `kernels/quantized_matvec.cl`, which explains itself."""

from portanet.engines.codegen import KernelWriter, fill
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.source import constants, template
from portanet.engines.opencl.cpu.matmul import CACHE_LINE, epilogue_of_a_row
from portanet.engines.optional_specs import QuantizedMatmulSpec
from portanet.layout import round_up

_SHORTEST_STEP = 32
_WEIGHTS_WORTH_A_THREAD = 1 << 15
_PREFETCH_DISTANCE = 1024  # bytes


def body(spec: QuantizedMatmulSpec, writer: KernelWriter, vector_bytes: int, work_items: int) -> tuple[list[str], int]:
    """The kernel's statements, and how many work-items it takes."""
    product, format = Product(spec, writer), spec.format
    lanes, step = vector_bytes // product.sum_dtype.itemsize, max(format.length, _SHORTEST_STEP)
    share = round_up(max(-(-product.columns // work_items), _WEIGHTS_WORTH_A_THREAD // product.depth, 1), lanes)
    text = fill(
        template("cpu/quantized_matvec"),
        **product.template_parts(),
        number=writer.dialect().type(product.sum_dtype),
        vector=writer.dialect(lanes).type(product.sum_dtype),
        constants=constants(
            ROWS=product.rows,
            LANES=lanes,
            STEP=step,
            LINES_IN_A_STEP=-(-format.row_size(step) * format.dtype.itemsize // CACHE_LINE),
            PREFETCH_DISTANCE=_PREFETCH_DISTANCE,
        ),
        transpose=template("cpu/transpose").splitlines(),
        load_a=product.load_a(),
        load_b=product.load_b(),
        load_a_run=product.load_a(lanes),
        load_b_run=product.load_b(lanes),
        b_address=product.address_in_b(),
        share=writer.size("share", share),
        epilogue=epilogue_of_a_row(product, lanes),
    )
    return text.splitlines(), -(-product.columns // share)
