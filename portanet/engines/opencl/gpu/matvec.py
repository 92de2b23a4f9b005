"""Fills in `kernels/quantized_matvec.cl`, which explains itself."""

from portanet.engines.codegen import Draft, Team, block, fill
from portanet.engines.codegen.gpu.target import ITEMS_PER_MULTIPROCESSOR
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.source import constants, template
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.optional_specs import QuantizedMatmulSpec

_TEAM, _LANES, _MOST_TOGETHER = 32, 8, 4


def suits(gpu: GpuTarget, spec: QuantizedMatmulSpec) -> bool:
    return spec.has_few_rows and spec.epilogue.shape[-2] <= gpu.group_size


def draft(gpu: GpuTarget, spec: QuantizedMatmulSpec) -> Draft:
    writer, team = gpu.writer(spec), min(_TEAM, gpu.group_size)
    product, teams = Product(spec, writer), gpu.group_size // team
    lanes, number = _LANES if spec.depth % _LANES == 0 else 1, writer.dialect().type(spec.dtype)
    has_work_to_spare = product.columns * team >= _MOST_TOGETHER * gpu.multiprocessors * ITEMS_PER_MULTIPROCESSOR
    together = _MOST_TOGETHER if has_work_to_spare and _MOST_TOGETHER * product.rows <= team else 1
    picks = [f".s{lane}" for lane in range(lanes)] if lanes > 1 else [""]

    def reduced(at: int) -> list[str]:
        lines = gpu.team_reduction(writer, Team(team), "add", spec.dtype, "total")
        return block("", [f"number total = dots[{at}];", *lines, f"kept = member == {at} ? total : kept;"])

    text = fill(
        template("gpu/quantized_matvec"),
        **product.template_parts(),
        number=number,
        vector=writer.dialect(lanes).type(spec.dtype),
        constants=constants(ROWS=product.rows, TEAM=team, TEAMS=teams, LANES=lanes, TOGETHER=together),
        load_a_run=product.load_a(lanes),
        load_b_run=product.load_b(lanes),
        add_products=[f"total = {_multiply_add(gpu, f'inputs[i]{at}', f'weights{at}')};" for at in picks],
        reduce=[line for at in range(product.rows * together) for line in reduced(at)],
        epilogue=product.epilogue("kept"),
    )
    return Draft(spec, writer, text.splitlines(), (-(-product.columns // (teams * together)), 1), spec.dtype)


def _multiply_add(gpu: GpuTarget, a: str, b: str) -> str:
    return f"fma({a}, {b}, total)" if gpu.capabilities.fast_fma else f"{a} * {b} + total"
