"""What the GPU schedule's products, convolutions and attention ask of each vendor's GPU, found without one.

It prints a table, and its exit status is 1 if a kernel uses scratch memory. No OpenCL device is needed.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
from gpu_compilers import compile_for, why_not

import portanet as pn
from portanet.engines import DeviceInfo, Kernel, KernelSpec
from portanet.engines.block_formats import BLOCK_FORMATS
from portanet.engines.cpu.engine import CpuEngine
from portanet.engines.opencl.common.source import KernelSource, program_text
from portanet.engines.opencl.gpu.capabilities import EXAMPLES
from portanet.engines.opencl.gpu.schedule import GpuSchedule
from portanet.nn import functional as F

# Compute units, kilobytes of local memory and the largest group, as each one's driver states them.
TARGETS = {
    "gfx1030": (30, 64, 256),  # Radeon RX 6800
    "gfx1100": (48, 64, 256),  # Radeon RX 7900 XTX
    "gfx1201": (32, 64, 256),  # Radeon RX 9070 XT
    "sm_80": (108, 48, 1024),  # A100
    "dg2": (512, 64, 1024),  # Arc A770
}
DTYPES = {"f32": pn.float32, "f16": pn.float16, "bf16": pn.bfloat16}
DEPTHS = 64, 96, 128
_FAMILIES = "matmul", "contraction", "paddedcontraction", "attention", "row", *BLOCK_FORMATS

Zeros = Callable[..., pn.Tensor]


def product(zeros: Zeros, side: int = 4096) -> object:
    return pn.jit(pn.matmul)(zeros(side, 512), zeros(512, side))


def eager_product(zeros: Zeros, side: int = 4096, depth: int = 512) -> object:
    return zeros(side, depth) @ zeros(depth, side)


def linear(zeros: Zeros) -> object:
    """The ragged width allows no wide loads along it."""
    return _with_gradients(lambda *given: F.gelu(F.linear(*given)), zeros(4096, 2048), zeros(4099, 2048), zeros(4099))


def convolution(zeros: Zeros) -> object:
    images, filters = zeros(32, 56, 56, 128).permute(0, 3, 1, 2), zeros(128, 128, 3, 3)
    return _with_gradients(partial(F.conv2d, padding=1), images, filters)


def channels_first(zeros: Zeros) -> object:
    """Its image allows no wide loads."""
    return F.conv2d(zeros(32, 64, 56, 56), zeros(128, 64, 3, 3), padding=1)


def attention(zeros: Zeros, depth: int, dropout_p: float = 0.0) -> object:
    attend = partial(F.scaled_dot_product_attention, is_causal=True, dropout_p=dropout_p)
    return _with_gradients(attend, *(zeros(8, 12, 1024, depth) for _ in range(3)))


def eager_masked_attention(zeros: Zeros) -> object:
    operands = [pn.asarray(zeros(8, 12, 1024, 128), requires_grad=True) for _ in range(3)]
    return F.scaled_dot_product_attention(*operands, attn_mask=zeros(8, 1, 1, 1024)).backward(operands[0].detach())


def decoding(zeros: Zeros, depth: int) -> object:
    step = pn.jit(partial(F.scaled_dot_product_attention, is_causal=True))
    return step(zeros(12, 1, depth), zeros(12, 2048, depth), zeros(12, 2048, depth), query_start=pn.asarray(5))


def quantized(zeros: Zeros, format: str, rows: int) -> object:
    """With many rows, also the gradient, for which the blocks run along the columns."""
    blocks = pn.zeros((4096, BLOCK_FORMATS[format].row_size(4096)), dtype=pn.uint8)
    linear = partial(F.linear, weight=pn.nn.QuantizedWeight(blocks, format))
    return pn.jit(linear)(zeros(1, 4096)) if rows == 1 else _with_gradients(linear, zeros(rows, 4096))


def softmax(zeros: Zeros) -> object:
    """Its rows are folded by the vendor's shuffle."""
    return pn.jit(partial(F.softmax, dim=-1))(zeros(4096, 1024))


def _with_gradients(function: Callable[..., pn.Tensor], *operands: pn.Tensor) -> object:
    return pn.jit(pn.grad(lambda *given: (function(*given) ** 2).sum(), argnums=tuple(range(len(operands)))))(*operands)


WORKLOADS: dict[str, Callable[[Zeros], object]] = {
    "product": product,
    "small-product": partial(product, side=256),
    "eager-product": eager_product,
    "odd-product": partial(eager_product, side=4095, depth=511),
    "linear": linear,
    "convolution": convolution,
    "channels-first": channels_first,
    **{f"attention-{depth}": partial(attention, depth=depth) for depth in DEPTHS},
    "attention-dropout": partial(attention, depth=64, dropout_p=0.1),
    "attention-eager-masked": eager_masked_attention,
    **{f"decoding-{depth}": partial(decoding, depth=depth) for depth in DEPTHS},
    "softmax": softmax,
    "quantized-product": partial(quantized, format="q4_k", rows=4096),
    **{f"decoding-{format}": partial(quantized, format=format, rows=1) for format in ("q6_k", "iq4_nl")},
}


def schedule_for(target: str) -> GpuSchedule:
    units, kilobytes, group = TARGETS[target]
    limits = {"compute_units": units, "local_memory": kilobytes << 10, "max_group_size": group}
    return GpuSchedule(vector_bytes=16, capabilities=EXAMPLES[target], **limits)


class _Drafter(CpuEngine):
    """Offers a schedule's families, keeps the specs that it is sent, and runs nothing."""

    def __init__(self, schedule: GpuSchedule) -> None:
        super().__init__()
        self._families = schedule.families
        self.specs: list[KernelSpec] = []

    def describe(self) -> DeviceInfo:
        return replace(super().describe(), optional_families=self._families)

    def compile(self, specs: Sequence[KernelSpec]) -> list[Kernel]:
        self.specs += specs
        return [Kernel(spec.name, lambda regions, scalars: None) for spec in specs]


def kernels_of(workload: str, dtype: str, schedule: GpuSchedule) -> list[KernelSource]:
    """With the second passes of those that have one."""
    engine = _Drafter(schedule)
    with pn.use_engine(pn.Device("report:0", engine, resolve=None)):
        WORKLOADS[workload](lambda *shape: pn.asarray(np.zeros(shape, DTYPES[dtype].numpy)))
    return [source for spec in engine.specs if spec.name.startswith(_FAMILIES) for source in schedule.kernels(spec)[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["*"], help=f"names or patterns: {', '.join(WORKLOADS)}")
    parser.add_argument("--target", action="append", choices=TARGETS, help="repeatable; by default all")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="repeatable; by default all")
    parser.add_argument("--source", action="store_true", help="print the kernels' text, and compile nothing")
    options = parser.parse_args()
    for pattern in options.workloads:
        if not any(fnmatchcase(name, pattern) for name in WORKLOADS):
            parser.error(f"there is no workload {pattern!r}; choose from {', '.join(WORKLOADS)}")
    workloads = [name for name in WORKLOADS if any(fnmatchcase(name, each) for each in options.workloads)]
    targets, has_spilled = options.target or TARGETS, False
    cases = itertools.product(targets, workloads, options.dtype or DTYPES)
    if options.source:
        for target, workload, dtype in cases:
            print(program_text(kernels_of(workload, dtype, schedule_for(target))))
        return
    for target in targets:
        if remedy := why_not(target):
            parser.error(f"a compiler for {target} is missing: {remedy}")
    print("| target | workload | dtype | registers | scratch bytes | local bytes |\n" + "|---" * 6 + "|")
    for target, workload, dtype in cases:
        sources = kernels_of(workload, dtype, schedule_for(target))
        kernels = [compile_for(target, program_text([source])) for source in sources]
        figures = [", ".join(map(str, column)) for column in zip(*(each[:3] for each in kernels), strict=True)]
        print(f"| {' | '.join([target, workload, dtype, *figures])} |", flush=True)
        has_spilled |= any(each.scratch for each in kernels)
    sys.exit(has_spilled)


if __name__ == "__main__":
    main()
