"""The loop behind `scan`, as an op. Its derivative is a loop the other way, and its batched form a loop of batches."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from portanet.compiler import nodes
from portanet.compiler.node_ops import LoopOp
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Primitive, needs_gradient
from portanet.core.interpreter import Derivative, join_tape
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.trace import Trace
from portanet.core.transfer import literal
from portanet.core.values import share
from portanet.dtypes import bool_
from portanet.engines.device import Device
from portanet.graph.activity import Activity
from portanet.graph.batching import Batching
from portanet.graph.linearization import Linearization
from portanet.graph.step import Recorder, Step
from portanet.layout import Layout, dense
from portanet.ops.primitives import cast, zero
from portanet.ops.views import swapaxes

Tensors: TypeAlias = list[Tensor]
Body: TypeAlias = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def loop(body: Body, carry: Sequence[Tensor], xs: Sequence[Tensor], steps: range) -> tuple[Tensors, Tensors]:
    """`carry, ys[t] = body(carry, xs[t])` for each t of `steps`, which goes through all of `xs` in either direction.

    `body` is called once. It keeps the carry's shapes and dtypes, and may read and write tensors from outside.
    """
    recorder = Recorder(len(steps))
    carries = [recorder.add_carry(each._live()) for each in carry]
    slices = [recorder.add_sliced(each._live()) for each in xs]

    def live_results() -> list[Tensors]:
        return [list(map(Tensor._live, each)) for each in body([each.stand_in for each in carries], slices)]

    following, ys = recorder.run(live_results)
    written = [each for each in recorder.captured.values() if each.stand_in._value is not each.start._value]
    shared = [each for each in recorder.captured.values() if each.stand_in._value is each.start._value]
    step = recorder.step([*carries, *written], shared, [*following, *[each.stand_in for each in written], *ys])
    if not step.outputs:
        return [], []
    operands = [each.outside for each in (*carries, *written, *recorder.slices, *shared)]
    results = _differentiable_loop(step, operands, steps, recorder.device)
    for each, last in zip(written, results[len(carries) :], strict=False):
        with scope.set(recording=scope.recording and each.stand_in._origin is not each.start._origin):
            each.outside[...] = last
        each.outside._value = share(each.outside._value)  # later steps read the write, so it was not lost
    return results[: len(carries)], results[len(step.carries) :]


def _differentiable_loop(step: Step, operands: Tensors, steps: range, device: Device) -> Tensors:
    """For the backward pass it keeps each step's carries, from which the rest of the step is computed again."""
    count, is_taped = len(step.outputs), needs_gradient(operands)
    step = step.with_history() if is_taped else step
    results = _loop_op.apply(
        [literal(False, bool_, device), *operands], {"step": step, "steps": steps, "device": device}
    )
    if not is_taped:
        return results
    reached = Activity(step).reached_from([at for at, each in enumerate(operands) if each._is_taped()])
    active = sorted(at for at in reached if results[at].dtype.is_float)
    history = [active.index(at) if at in active else results[at] for at in range(count, len(results))]

    def pullback(cotangents: dict[int, Tensor], saved: Tensors, wanted: list[bool]) -> list[Tensor | None]:
        return _backward(step, steps, {active[at]: each for at, each in cotangents.items()}, saved, wanted)

    join_tape(Derivative([results[at] for at in active], operands, pullback, [*history, *operands[len(history) :]]))
    return results[:count]


def _backward(
    step: Step, steps: range, cotangents: dict[int, Tensor], saved: Tensors, wanted: list[bool]
) -> list[Tensor | None]:
    """Of the inputs, the `carried` ones' cotangents pass from step to step, the `stacked` ones' are kept for each step,
    and the `summed` ones' are added up. The `seeded` outputs are given a cotangent at each step.
    """
    history, xs, shared = step.grouped(saved)
    places, activity = step.grouped(range(len(saved))), Activity(step)
    reached = activity.reached_from([at for at, is_wanted in enumerate(wanted) if is_wanted])
    leading = activity.leading_to(cotangents)
    carried = [at for at in places[0] if at in reached & leading and saved[at].dtype.is_float]
    stacked, summed = ([at for at in group if wanted[at] and at in leading] for group in places[1:])
    varied, seeded = [*carried, *stacked, *summed], sorted(at for at in cotangents if at >= len(history))
    if not varied:
        return [None] * len(saved)

    def body(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        inputs = [*slices[len(seeded) :], *shared]
        given = dict(zip(carried, carry, strict=False)) | dict(zip(seeded, slices, strict=False))

        def replay(chosen: Tensors) -> Tensors:
            replaced = dict(zip(varied, chosen, strict=True))
            return step.replay([replaced.get(at, each) for at, each in enumerate(inputs)])

        call = Linearization("scan", replay, [[inputs[at] for at in varied]], {}, [0], has_aux=False)
        found = dict(zip(varied, call.pull_back([given.get(at) for at in range(len(step.outputs))]), strict=True))
        totals = [total + cast(found[at], total.dtype) for at, total in zip(summed, carry[len(carried) :], strict=True)]
        return [*[found[at] for at in carried], *totals], [found[at] for at in stacked]

    start = [cotangents[at] if at in cotangents else zero(saved[at], saved[at].shape[1:]) for at in carried]
    start += [literal(0, saved[at].dtype.arithmetic, saved[at].device, saved[at].shape) for at in summed]
    ends, stacks = loop(body, start, [*[cotangents[at] for at in seeded], *history, *xs], steps[::-1])
    gradients = dict(zip([*carried, *summed, *stacked], [*ends, *stacks], strict=True))
    return [cast(gradients[at], saved[at].dtype) if at in gradients else None for at in range(len(saved))]


@Primitive
def _loop_op(anywhere: Node, *operands: Node, step: Step, steps: range, device: Device) -> list[Node]:
    """`anywhere` is there in case nothing else is. Each carry keeps the order in memory that it starts with."""
    assert scope.trace is not None
    outer, trace = scope.trace, Trace("scan")
    carries, xs, shared = step.grouped(operands)
    carries = [nodes.arranged(each, each.layout.order) for each in carries]
    carries, xs, shared = ([nodes.in_memory(each) for each in group] for group in (carries, xs, shared))
    layouts = [
        *[dense(each.shape, each.layout.order) for each in carries],
        *[Layout(each.shape[1:], each.layout.strides[1:]) for each in xs],
        *[each.layout for each in shared],
    ]
    inputs = [nodes.given(each.dtype, layout) for each, layout in zip(operands, layouts, strict=True)]
    with scope.tracing(trace), scope.set(recording=False, slots=None):
        given = [Tensor._of(trace.value(each, device)) for each in inputs]
        made = [trace.node(each._value) for each in step.replay(given)]
        outputs = [
            nodes.arranged(new, old.layout.order) if old.layout.size else old
            for new, old in zip(made, inputs[: len(carries)], strict=False)
        ]
        # Each is written straight into its place in the stack, so none may be another's value or a view.
        outputs += [nodes.copy(nodes.barrier(each), order=each.layout.order) for each in made[len(carries) :]]
        for each in outputs:
            trace.value(each, device)
    strides = tuple([each.layout.strides[0] for each in xs])
    op = LoopOp(tuple(inputs), tuple(outputs), tuple(trace.effects), len(carries), strides, steps)
    return outer.loop(op, [*carries, *xs, *shared])


@_loop_op.batching
def _loop_of_batches(
    anywhere: Tensor, *operands: Tensor, mapped: tuple[bool, ...], step: Step, steps: range, device: Device
) -> Tensors:
    level = Batching(next(len(each) for each, is_mapped in zip(operands, mapped[1:], strict=True) if is_mapped))
    (carry, xs, shared), (is_carry_mapped, is_xs_mapped, is_shared_mapped) = map(step.grouped, (operands, mapped[1:]))

    def body(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        flags = [True] * len(carry) + is_xs_mapped + is_shared_mapped
        inputs = [
            level.example_of(x._live()) if flag else x
            for x, flag in zip([*carry, *slices, *shared], flags, strict=True)
        ]
        outputs = list(map(level.stacked, level.run(step.replay, inputs)))
        return outputs[: len(carry)], outputs[len(carry) :]

    carry = [each if flag else level.stacked(each) for each, flag in zip(carry, is_carry_mapped, strict=True)]
    xs = [swapaxes(each, 0, 1) if flag else each for each, flag in zip(xs, is_xs_mapped, strict=True)]
    carry, ys = loop(body, carry, xs, steps)
    return [*carry, *[swapaxes(each, 0, 1) for each in ys]]
