"""The kit leaves no C outside `Dialect`: here it writes Python, which has no braces, types, `?:` or `for (;;)`."""

from dataclasses import dataclass, replace
from itertools import product
from textwrap import indent

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet.engines import Kernel, RowSpec
from portanet.engines.codegen import GpuSchedule, KernelWriter, Point, ScalarDialect, split_k, walk
from portanet.engines.cpu.engine import CpuEngine
from portanet.nn import functional as F
from portanet.workout.devices import use


class Index(int):
    """The kit's `/` of indices truncates, as all its dividends are positive."""

    def __truediv__(self, other):
        return Index(int(self) // other)

    def __rtruediv__(self, other):
        return Index(other // int(self))


for _name in "__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__mod__":
    setattr(Index, _name, lambda a, b, name=_name: Index(getattr(int, name)(a, b)))


def suite(head, body):
    return [f"{head}:", *[indent(line, "    ") for line in body or ["pass"]]]


@dataclass(frozen=True)
class Python(ScalarDialect):
    def type(self, dtype):
        return f"np.{dtype}"

    def literal(self, value, dtype):
        return f"np.{dtype}({f'{str(float(value))!r}' if dtype.is_float else int(value)})"

    def load(self, pointer, index, step, dtype):
        return f"{pointer}.view(np.{dtype})[{pointer}_offset + {index}]"

    def store(self, pointer, index, step, dtype, register):
        return [f"{self.load(pointer, index, step, dtype)} = {register}"]

    def convert(self, value, source, target):
        return f"np.array({value}, np.{source}).astype(np.{target})[()]"

    def select(self, condition, chosen, otherwise, dtype):
        return f"({chosen} if {condition} else {otherwise})"

    def call(self, function, dtype, *args):
        return f"np.{function}({', '.join(args)})"

    def report_fault(self, fault_word, code, value):
        return f"{fault_word}.view(np.int64)[:2] = {code}, {value}"

    def negate(self, operator, value, dtype):
        return f"(not {value})" if operator == "!" else operator + value

    def to_index(self, integer):
        return f"Index({integer})"

    def choose(self, condition, chosen, otherwise):
        return self.select(condition, chosen, otherwise, pn.int64)

    def both(self, first, second):
        return f"{first} and {second}"

    def either(self, first, second):
        return f"{first} or {second}"

    def reinterpret(self, pointer, dtype):
        return pointer

    def declare(self, name, dtype, value, *, varies=False):
        return f"{name} = np.{dtype}({value})"

    def declare_index(self, name, value, *, varies=False):
        return f"{name} = Index({value})"

    def declare_array(self, name, dtype, length):
        return f"{name} = [None] * {length}"

    def assign(self, variable, value):
        return f"{variable} = {value}"

    def scope(self, body):
        return list(body)

    def branch(self, condition, body, otherwise=()):
        return suite(f"if {condition}", body) + suite("else", otherwise)

    def repeat(self, condition, body):
        return suite(f"while {condition}", body)

    def loop(self, counter, start, condition, step, body, *, unroll=1):
        first = [] if start is None else [self.declare_index(counter, start)]
        return first + self.repeat(condition, [*body, f"{counter} += {step}"])

    def unrolled(self, counter, count, body):
        return suite(f"for {counter} in range({count})", body)


class Coroutines(GpuSchedule):
    """A work-item is a generator, and a group's take turns between barriers."""

    group_size, multiprocessors, barrier = 8, 1, "yield"

    def writer(self, spec):
        return KernelWriter(Python(), specialize=spec.specialize, hoist=False)

    def source(self, draft):
        code = compile("\n".join(suite("def item(group, group_y, local_id)", [*draft.lines, "yield"])), "", "exec")

        def launch(regions, scalars):
            names = {"np": np, "Index": Index, "partials": [None] * self.group_size}
            names |= {name: Index(value) for name, value in draft.writer.sizes.items()}
            names |= {name: scalars[slot] for slot, (name, _) in draft.writer.scalars.items()}
            for slot, (name, *_) in draft.writer.pointers.items():
                names[name], names[f"{name}_offset"] = regions[slot]
            exec(code, names)
            for place in product(*map(range, draft.groups)):
                items = [names["item"](*map(Index, (*place, each))) for each in range(self.group_size)]
                list(zip(*items, strict=True))

        return launch

    def product(self, spec):
        """In two parts, each by `walk`."""
        span = -(-spec.depth // 2)

        def multiply(epilogue):
            def body(writer, point):
                dialect, (*batch, row, column, part) = writer.dialect(), point.coordinates

                def add(at, lanes):
                    a, b = Point([*batch, row, *at]), Point([*batch, *at, column])
                    return [f"total += {writer.load(spec.a, a)} * {writer.load(spec.b, b)}"]

                ends = f"{part} * {span}", dialect.least(f"({part} + 1) * {span}", str(spec.depth))
                finish, _ = writer.run(epilogue, point, accumulator="total")
                return ["total = 0", *walk(writer, (spec.depth,), ends, "k", 1, add), *finish]

            return self.for_each(spec, (*spec.epilogue.shape, 2), body, vectorize=False)

        return split_k(self, spec, 2, multiply)


class PythonEngine(CpuEngine):
    def describe(self):
        return replace(super().describe(), optional_families=frozenset({RowSpec}))

    def compile(self, specs):
        def kernel(launches, workspace):
            return Kernel("", lambda *given: [each(*given) for each in launches], workspace)

        return [kernel(*Coroutines().kernels(spec)) for spec in specs]


@pytest.fixture(autouse=True)
def in_python():
    with use(PythonEngine()), np.errstate(all="ignore"):
        yield


def integers(*shape, below=9):
    return np.random.default_rng(shape).integers(0, below, shape)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [5, 40, 700])
def test_rows_and_reductions(run, axis, length):
    x = np.moveaxis(integers(length, 3), 0, axis).astype(np.float32, order="C")
    shares, top = run(lambda x: (F.softmax(x, axis), x.max(axis)))(pn.asarray(x))
    assert_allclose(shares.numpy(), np.exp(x) / np.exp(x).sum(axis, keepdims=True), rtol=1e-5)
    assert_array_equal(top.numpy(), x.max(axis))


def test_a_product_in_parts():
    a, b = integers(3, 7).astype(np.float32), integers(7, 4).astype(np.float32)
    assert_array_equal((pn.asarray(a) @ pn.asarray(b)).numpy(), a @ b)


def test_a_gather_and_its_fault():
    table = pn.asarray(integers(5, 3))
    assert_array_equal(table[pn.asarray([4, -5])].numpy(), integers(5, 3)[[4, 0]])
    with pytest.raises(IndexError, match="5"):
        table[pn.asarray([5])].numpy()


@pytest.mark.parametrize(("count", "places"), [(7, 3), (33, 40), (100, 7), (1400, 1)])
def test_scatters_in_turn_sorted_and_in_pieces(count, places):
    indices, updates = integers(count, below=places), integers(count)
    added = pn.scatter_add(pn.zeros(places, dtype=pn.int64), pn.asarray(indices), pn.asarray(updates))
    assert_array_equal(added.numpy(), np.bincount(indices, updates, places))
    written, expected = pn.zeros(places, dtype=pn.int64), np.zeros(places)
    written[pn.asarray(indices)], expected[indices] = pn.asarray(updates), updates
    assert_array_equal(written.numpy(), expected)


def test_a_walk_carries_from_axis_to_axis():
    writer, seen = KernelWriter(Python(), specialize=True, hoist=False), []
    lines = walk(writer, (2, 3, 4), ("Index(6)", "19"), "i", 1, lambda at, _: [f"seen.append(({', '.join(at)}))"])
    exec("\n".join(lines), {"Index": Index, "seen": seen})
    assert seen == list(np.ndindex(2, 3, 4))[6:19]
