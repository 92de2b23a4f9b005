"""The loops around a kernel's statements. Threads take runs of items, and the innermost loop is one vector wide."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt, prod

from portanet.engines import KernelSpec, MatmulSpec, ReduceSpec
from portanet.engines.codegen import (
    Body,
    KernelWriter,
    Point,
    Schedule,
    block,
    can_vectorize,
    run_reduce_epilogue,
    terms_adjoin,
    walk,
)
from portanet_c.dialect import CDialect
from portanet_c.lanes import LANES, each_lane, moved, round_up
from portanet_c.product import Tiling, as_reduction, blocked_product
from portanet_c.source import Source, function

_WORK_IN_A_SHARE = 32768  # elements: fewer take less time than waking a thread does
_LONGEST_RUNNING_SUM = 512  # a longer one loses too many digits


@dataclass(frozen=True)
class CSchedule(Schedule[Source]):
    threads: int
    tiling: Tiling

    def writer(self, spec: KernelSpec) -> KernelWriter:
        return KernelWriter(CDialect(), specialize=spec.specialize, hoist=True)

    def for_each(
        self, spec: KernelSpec, shape: tuple[int, ...], body: Body, *, vectorize: bool, cost: int = 1
    ) -> Source:
        writer = self.writer(spec)

        def step(at: list[str], lanes: int) -> list[str]:
            return each_lane(lanes, body(writer, moved(at, lanes)))

        lines = walk(writer, shape, ("begin", "end"), "i", LANES if vectorize else 1, step)
        return function(spec.name, writer, lines, items=prod(shape), share=_share(cost))

    def reduction_span(self, spec: ReduceSpec) -> int:
        shortest = _LONGEST_RUNNING_SUM * (LANES if terms_adjoin(spec) else 1)
        return round_up(isqrt(prod(spec.reduced_shape)), shortest)

    def reduce(self, spec: ReduceSpec, writer: KernelWriter, span: int) -> Source:
        """An item is one part of one result. Each lane has a total: of some terms if they adjoin, else of a result."""
        terms, kept = prod(spec.reduced_shape), spec.epilogue.shape
        lanes_share_a_result = terms_adjoin(spec)
        widest = LANES if can_vectorize(spec.terms) else 1
        length = writer.size("span", span)

        def start(lanes: int) -> list[str]:
            identity = writer.dialect().literal(spec.identity, spec.dtype)
            return [
                f"{writer.dialect().type(spec.dtype)} totals[{lanes}];",
                *_over(lanes, f"totals[lane] = {identity};"),
            ]

        def take_in(total: str, term: str) -> str:
            return f"{total} = {writer.apply(spec.reduction, spec.dtype, total, term)};"

        def add_terms(point: Point, lanes: int) -> list[str]:
            lines, term = writer.run(spec.terms, point, prefix="term_")
            return each_lane(lanes, [*lines, take_in(f"totals[{'lane' if lanes > 1 else 0}]", term)])

        def over_terms(part: str, lanes: int, step: Callable[[list[str], int], list[str]]) -> list[str]:
            return [
                f"const index_t part = {part}, first_term = part * {length};",
                f"const index_t last_term = smaller(first_term + {length}, {writer.size('terms', terms)});",
                *walk(writer, spec.reduced_shape, ("first_term", "last_term"), "r", lanes, step),
            ]

        def one_result(at: list[str], _: int) -> list[str]:
            part, *result = at
            return [
                *start(LANES),
                *over_terms(part, widest, lambda r, lanes: add_terms(moved(result + r, lanes), lanes)),
                *block(f"for (int lane = 1; lane < {LANES}; lane++)", [take_in("totals[0]", "totals[lane]")]),
                *run_reduce_epilogue(spec, writer, Point(result), "totals[0]"),
            ]

        def neighbouring_results(at: list[str], lanes: int) -> list[str]:
            part, *result = moved(at, lanes).coordinates
            return [
                *start(lanes),
                *over_terms(part, 1, lambda r, _: add_terms(Point(result + r, axis=len(result) - 1), lanes)),
                *_over(lanes, *run_reduce_epilogue(spec, writer, Point(result), "totals[lane]")),
            ]

        shape = (-(-terms // span), *kept)
        body = one_result if lanes_share_a_result else neighbouring_results
        lines = walk(writer, shape, ("begin", "end"), "i", 1 if lanes_share_a_result else widest, body)
        share = max(_WORK_IN_A_SHARE // span, 1) if lanes_share_a_result else _share(span)
        return function(spec.name, writer, lines, items=prod(shape), share=share)

    def product(self, spec: MatmulSpec) -> tuple[list[Source], int]:
        if 1 in spec.epilogue.shape[-2:]:  # each number of the matrix is used once, so packing it would be a waste
            return self.kernels(as_reduction(spec))
        return blocked_product(spec, self.writer(spec), self.tiling, self.threads)


def _share(cost: int) -> int:
    return round_up(max(_WORK_IN_A_SHARE // cost, 1), LANES)


def _over(lanes: int, *lines: str) -> list[str]:
    return block(f"for (int lane = 0; lane < {lanes}; lane++)", lines)
