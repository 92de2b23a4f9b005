"""Operator fusion: decides which nodes share a kernel. It takes linear time, and computes no node twice.

The two passes are producer-consumer fusion and sibling fusion, in the terms of XLA's `multi_output_fusion.h`:

    x ─▶ [exp] ─▶ [sum]   becomes   x ─▶ [exp ─▶ sum]

    x ─┬▶ [sin]           becomes   x ─▶ [sin, cos]
       └▶ [cos]
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from math import prod

from portanet.compiler.groups import Group, Loop, Read
from portanet.compiler.node_ops import (
    BarrierOp,
    GatherOp,
    IndexOp,
    InsertOp,
    IterationOp,
    MatmulOp,
    Pointwise,
    ReduceOp,
    ResultOp,
    ScalarOp,
)
from portanet.compiler.nodes import COPY, Node
from portanet.compiler.rows import RowGroup, domain_of, merge_rows
from portanet.engines.interface import DeviceInfo
from portanet.engines.optional_specs import GatherMapSpec, RowSpec
from portanet.engines.scalar import Constant
from portanet.layout import Layout

_MOST_NODES = 512  # compile time grows faster than a kernel's length
_MOST_GATHERS = 8
_NUMBERS = Constant, IterationOp, ScalarOp  # which reach a kernel as scalars
_TINY = 1024  # a map of fewer points costs less than its launch


def fuse(
    nodes: Sequence[Node], outputs: Sequence[Node], device: DeviceInfo, *, constants_are_operands: bool
) -> list[Group]:
    """Groups in an order that can run, each knowing which of its nodes to store."""
    fuser = _Fuser(outputs, device, constants_are_operands)
    groups = fuser.fuse_siblings(fuser.fuse_producers(nodes))
    stored = {node.base for node in outputs}
    for group in groups:
        stored.update(
            read.source.base
            for read in group.reads()
            if read.needs_value and (read.loop is None or fuser.loop_of.get(read.source.base) is not read.loop)
        )
    for group in groups:
        group.stores = sorted(stored.intersection(group.nodes()), key=lambda node: node.serial)
    return groups


class _Fuser:
    def __init__(self, outputs: Sequence[Node], device: DeviceInfo, constants_are_operands: bool) -> None:
        self._outputs = {node.base for node in outputs}
        self._device = device
        self._has_rows = RowSpec in device.optional_families
        self._inlined_ops = (IndexOp,) if constants_are_operands else (IndexOp, Constant)
        self.group_of: dict[Node, Group] = {}
        self.loop_of: dict[Node, Loop | None] = {}
        self._has_readers: set[Group] = set()  # among the groups that `fuse_siblings` has visited

    def fuse_producers(self, nodes: Sequence[Node]) -> list[Group]:
        """From last to first, put each node in the earliest group that reads it. Later readers find it stored.

        Computing as late as possible keeps the backward pass's values out of memory during the forward pass.
        """
        groups: list[Group] = []
        readers: defaultdict[Node, list[tuple[Group, Read]]] = defaultdict(list)
        results: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in reversed(nodes):
            if isinstance(node.op, ResultOp):
                results[node.inputs[0]].append(node)
            if isinstance(node.op, ResultOp) or not node.is_computed:
                continue
            group, loop = self._join_reader(node, readers.pop(node, [])) or self._open(node, groups)
            if isinstance(node.op, Pointwise):
                assert loop is not None
                loop.nodes.append(node)
                loop.strided |= _strided(node)
            else:
                _anchor(group, node)
                group.results = results.pop(node, [])
                self.group_of |= dict.fromkeys(group.results, group)
            self.group_of[node], self.loop_of[node] = group, loop
            for read in group.reads_of(node, loop if isinstance(node.op, Pointwise) else None):
                readers[read.source.base].append((group, read))
        return groups[::-1]

    def fuse_siblings(self, groups: list[Group]) -> list[Group]:
        """From first to last, merge a map into an earlier loop over as many points, once its inputs are ready there.

        This joins siblings, such as an optimizer's new weights and new moments, and gathers tiny maps. If the engine
        has row kernels, maps and reductions also join the reductions that they follow or share an operand with.
        """
        latest_loop: dict[int, Group] = {}
        latest_reduction: dict[Hashable, Group] = {}
        heavy_kernels = sorted(group.time for group in groups if group.anchor and not domain_of(group))
        for group in groups:
            size = prod(group.body.shape) if group.body else 0
            needs = [(source, read) for read in group.reads() if (source := self._source(read, group))]
            sources = _latest_first(source for source, _ in needs)
            # Two reductions are worth merging if they share a large operand. They also are if they have one domain and
            # no heavy kernel runs between them, since delaying the first then keeps nothing in memory for long.
            keys: list[Hashable] = [each.base for each in _full_size_operands(group) if each.layout.size > _TINY]
            keys += [(domain, bisect(heavy_kernels, group.time))] if (domain := domain_of(group)) else []
            related = [self._current(latest_reduction[each]) for each in keys if each in latest_reduction]
            sibling = self._current(latest_loop.get(size, group))
            is_profitable = sibling is not group and (size <= _TINY or sibling.operands & _full_size_operands(group))
            if not (
                any(self._merge(group, target, needs) for target in sources[:1])
                or any(self._merge_rows(group, target, needs) for target in sources[:2] + _latest_first(related))
                or (is_profitable and self._merge(group, sibling, needs))
            ):
                latest_loop[size] = group
            merged = self._current(group)
            self._has_readers |= set(map(self._current, sources)) - {merged}
            if domain_of(merged):
                latest_reduction |= dict.fromkeys(keys, merged)
        return _latest_first(self.group_of.values())[::-1]

    def _current(self, group: Group) -> Group:
        """The group that this one has become part of."""
        return self.group_of[next(group.nodes())]

    def _open(self, node: Node, groups: list[Group]) -> tuple[Group, Loop | None]:
        has_body = isinstance(node.op, Pointwise | ReduceOp | MatmulOp)
        group = Group(node.serial, Loop(node.shape) if has_body else None, operands={node, *self._operands(node)})
        groups.append(group)
        return group, group.body

    def _join_reader(self, node: Node, readers: list[tuple[Group, Read]]) -> tuple[Group, Loop] | None:
        if not readers:
            return None
        group = min((group for group, _ in readers), key=lambda group: group.position)
        reads = [read for reader, read in readers if reader is group]
        loop = reads[0].loop
        if loop is None or any(read.loop is not loop for read in reads) or len(loop.nodes) >= _MOST_NODES:
            return None
        is_stored = node in self._outputs or len(reads) < len(readers)
        if isinstance(node.op, Pointwise):
            if is_stored and loop is group.prologue:  # a prologue cannot store
                return None
            shape = loop.shape_with(node.shape, _strided(node))
        elif self._can_anchor(node, group, is_stored=is_stored):
            shape = loop.shape_with(node.shape, set(), is_fixed=True)
        else:
            return None
        operands = group.operands - {read.source for read in reads} | self._operands(node)
        operands |= {node} if is_stored else set()
        if shape is None or not self._fit(operands):
            return None
        loop.shape, group.operands = shape, operands
        return group, loop

    def _can_anchor(self, node: Node, group: Group, *, is_stored: bool) -> bool:
        if not isinstance(node.op, GatherOp):
            return isinstance(node.op, ReduceOp | MatmulOp) and group.anchor is None
        if GatherMapSpec not in self._device.optional_families or is_stored or group.body is None:
            return False
        # Apart, a gather moves plain bits. Fused, a half-precision NaN would not keep its own.
        computes = any(each.op not in (COPY, BarrierOp()) for each in group.body.nodes)
        has_room = len(group.anchors) < _MOST_GATHERS and all(isinstance(each.op, GatherOp) for each in group.anchors)
        return computes and has_room

    def _merge(self, group: Group, target: Group, needs: list[tuple[Group, Read]]) -> bool:
        if group.anchor or group.body is None or target.body is None or isinstance(target, RowGroup):
            return False
        if len(target.body.nodes) + len(group.body.nodes) > _MOST_NODES:
            return False
        if group.site.phase > target.site.phase and prod(group.body.shape) > _TINY:
            return False  # see `Site.phase`
        for source, read in needs:
            if source.position > target.position or (source is target and read.loop is None):
                return False
        operands = target.operands | group.operands
        shape = target.body.shape_with(group.body.shape, group.body.strided)
        if shape is None or not self._fit(operands):
            return False
        target.body.shape, target.operands = shape, operands
        target.body.nodes += group.body.nodes
        target.body.strided |= group.body.strided
        for node in group.body.nodes:
            self.group_of[node], self.loop_of[node] = target, target.body
        return True

    def _merge_rows(self, group: Group, target: Group, needs: list[tuple[Group, Read]]) -> bool:
        """Merge two groups into a row kernel, which runs in the place of one of them.

        That is the earlier, `target`, if all inputs are ready by then. It may be `group` if nothing reads `target` yet.
        """
        is_ready = all(source.position <= target.position for source, _ in needs)
        # An optimizer's update may follow a backward pass's reduction into its kernel.
        is_in_phase = group.site.phase == target.site.phase or (
            group.site.phase < target.site.phase and not domain_of(group)
        )
        if not self._has_rows or not is_in_phase or not (is_ready or target not in self._has_readers):
            return False
        rows = merge_rows(target, group, target.position if is_ready else group.position)
        if rows is None or len(nodes := list(rows.nodes())) > _MOST_NODES or not self._fit(rows.operands):
            return False
        if target in self._has_readers:
            self._has_readers.add(rows)
        self.group_of |= dict.fromkeys(nodes, rows)
        self.loop_of |= dict.fromkeys(nodes, rows.body)
        return True

    def _fit(self, operands: set[Node]) -> bool:
        """Whether one kernel can take these, and the fault word."""
        most = self._device.max_bindings
        if len(operands) >= self._device.max_operands:
            return False
        return most is None or len({each.base for each in operands if not isinstance(each.base.op, _NUMBERS)}) < most

    def _source(self, read: Read, reader: Group) -> Group | None:
        source = self.group_of.get(read.source.base)
        return None if source is reader else source

    def _operands(self, node: Node) -> set[Node]:
        if isinstance(node.op, GatherOp):  # each has its own slots, even for what others read too
            return set(map(copy, node.inputs))
        return {source for source in node.inputs if not isinstance(source.base.op, self._inlined_ops)}


def _anchor(group: Group, node: Node) -> None:
    group.anchors.append(node)
    if group.body is not None:
        group.body.is_fixed = True
    if isinstance(node.op, ReduceOp | InsertOp):
        group.prologue = Loop(node.inputs[-1].shape, is_fixed=True)


def _latest_first(groups: Iterable[Group]) -> list[Group]:
    return sorted(set(groups), key=lambda group: -group.position)


def _strided(node: Node) -> set[Layout]:
    return {source.layout for source in node.inputs if not source.layout.is_contiguous}


def _full_size_operands(group: Group) -> set[Node]:
    """Reading one of these once for two maps saves memory traffic."""
    return {operand for operand in group.operands if operand.is_whole}
