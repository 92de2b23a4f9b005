"""Decides which nodes share a kernel. Both passes take time in proportion to the graph, and nothing is recomputed."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from math import prod

from portanet.compiler.groups import Group, Read, Stage
from portanet.compiler.nodes import POINTWISE, Kind, Node
from portanet.compiler.rows import RowGroup, frame_of, joined
from portanet.engines.interface import DeviceInfo
from portanet.engines.optional_specs import RowSpec
from portanet.layout import Layout

_MOST_NODES = 512  # compile time grows faster than a kernel's length
_TINY = 1024  # a map of fewer points costs less than its launch


def fuse(
    nodes: Sequence[Node], outputs: Sequence[Node], device: DeviceInfo, *, constants_are_operands: bool
) -> list[Group]:
    """Groups in an order that can run, each knowing which of its nodes to store."""
    fuser = _Fuser(outputs, device, constants_are_operands)
    groups = fuser.hoist(fuser.sink(nodes))
    stored = {node.base for node in outputs}
    for group in groups:
        stored.update(
            read.source.base
            for read in group.reads()
            if read.needs_value and (read.stage is None or fuser.stage_of.get(read.source.base) is not read.stage)
        )
    for group in groups:
        group.stores = sorted(stored.intersection(group.nodes()), key=lambda node: node.serial)
    return groups


class _Fuser:
    def __init__(self, outputs: Sequence[Node], device: DeviceInfo, constants_are_operands: bool) -> None:
        self._outputs = {node.base for node in outputs}
        self._max_operands = device.max_operands
        self._has_rows = RowSpec in device.optional_families
        self._free_kinds = {Kind.INDEX} if constants_are_operands else {Kind.INDEX, Kind.CONSTANT}
        self.group_of: dict[Node, Group] = {}
        self.stage_of: dict[Node, Stage | None] = {}
        self._read: set[Group] = set()  # by the groups that `hoist` has passed

    def sink(self, nodes: Sequence[Node]) -> list[Group]:
        """From last to first, put each node in the earliest group that reads it. Later readers find it stored.

        Computing as late as possible keeps the backward pass's values out of memory during the forward pass.
        """
        groups: list[Group] = []
        readers: defaultdict[Node, list[tuple[Group, Read]]] = defaultdict(list)
        results: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in reversed(nodes):
            if node.kind is Kind.RESULT:
                results[node.inputs[0]].append(node)
            if node.kind is Kind.RESULT or not node.is_computed:
                continue
            group, stage = self._join_reader(node, readers.pop(node, [])) or self._open(node, groups)
            if node.kind in POINTWISE:
                assert stage is not None
                stage.nodes.append(node)
                stage.strided |= _strided(node)
            else:
                _anchor(group, node)
                group.results = results.pop(node, [])
                self.group_of |= dict.fromkeys(group.results, group)
            self.group_of[node], self.stage_of[node] = group, stage
            for read in group.reads_of(node, stage if node.kind in POINTWISE else None):
                readers[read.source.base].append((group, read))
        return groups[::-1]

    def hoist(self, groups: list[Group]) -> list[Group]:
        """From first to last, merge a map into an earlier loop over as many points, once its inputs are ready there.

        This joins siblings, such as an optimizer's new weights and new moments, and gathers tiny maps. If the engine
        has row kernels, maps and reductions also join the reductions that they follow or share an operand with.
        """
        latest_loop: dict[int, Group] = {}
        latest_reduction: dict[Hashable, Group] = {}
        milestones = sorted(group.time for group in groups if group.anchor and not frame_of(group))
        for group in groups:
            size = prod(group.body.shape) if group.body else 0
            needs = [(source, read) for read in group.reads() if (source := self._source(read, group))]
            sources = _latest_first(source for source, _ in needs)
            # Reductions are kin if they share an operand, or if no heavier kernel stands between them: waiting for one
            # another then keeps nothing in memory for long.
            ties: list[Hashable] = [each.base for each in _buffers(group) if each.layout.size > _TINY]
            ties += [(frame, bisect(milestones, group.time))] if (frame := frame_of(group)) else []
            kin = [self._now(latest_reduction[each]) for each in ties if each in latest_reduction]
            sibling = self._now(latest_loop.get(size, group))
            is_close = sibling is not group and (size <= _TINY or sibling.operands & _buffers(group))
            if not (
                any(self._merge(group, host, needs) for host in sources[:1])
                or any(self._merge_rows(group, host, needs) for host in sources[:2] + _latest_first(kin))
                or (is_close and self._merge(group, sibling, needs))
            ):
                latest_loop[size] = group
            merged = self._now(group)
            self._read |= set(map(self._now, sources)) - {merged}
            if frame_of(merged):
                latest_reduction |= dict.fromkeys(ties, merged)
        return _latest_first(self.group_of.values())[::-1]

    def _now(self, group: Group) -> Group:
        """The group that this one has become part of."""
        return self.group_of[next(group.nodes())]

    def _open(self, node: Node, groups: list[Group]) -> tuple[Group, Stage | None]:
        has_body = node.kind in POINTWISE or node.kind in (Kind.REDUCE, Kind.MATMUL)
        group = Group(node.serial, Stage(node.shape) if has_body else None, operands={node, *self._operands(node)})
        groups.append(group)
        return group, group.body

    def _join_reader(self, node: Node, readers: list[tuple[Group, Read]]) -> tuple[Group, Stage] | None:
        if not readers:
            return None
        group = min((group for group, _ in readers), key=lambda group: group.position)
        reads = [read for reader, read in readers if reader is group]
        stage = reads[0].stage
        if stage is None or any(read.stage is not stage for read in reads) or len(stage.nodes) >= _MOST_NODES:
            return None
        is_stored = node in self._outputs or len(reads) < len(readers)
        if node.kind in POINTWISE:
            if is_stored and stage is group.feed:  # better the epilogue of whatever comes before
                return None
            shape = stage.shape_with(node.shape, _strided(node))
        elif node.kind in (Kind.REDUCE, Kind.MATMUL) and group.anchor is None:
            shape = stage.shape_with(node.shape, set(), is_fixed=True)
        else:
            return None
        operands = group.operands - {read.source for read in reads} | self._operands(node)
        operands |= {node} if is_stored else set()
        if shape is None or len(operands) >= self._max_operands:  # one is kept for the fault word
            return None
        stage.shape, group.operands = shape, operands
        return group, stage

    def _merge(self, group: Group, host: Group, needs: list[tuple[Group, Read]]) -> bool:
        if group.anchor or group.body is None or host.body is None or isinstance(host, RowGroup):
            return False
        if len(host.body.nodes) + len(group.body.nodes) > _MOST_NODES:
            return False
        if group.site.phase > host.site.phase and prod(group.body.shape) > _TINY:
            return False  # what a backward pass computes again would be held from the forward pass on
        for source, read in needs:
            if source.position > host.position or (source is host and read.stage is None):
                return False
        operands = host.operands | group.operands
        shape = host.body.shape_with(group.body.shape, group.body.strided)
        if shape is None or len(operands) >= self._max_operands:
            return False
        host.body.shape, host.operands = shape, operands
        host.body.nodes += group.body.nodes
        host.body.strided |= group.body.strided
        for node in group.body.nodes:
            self.group_of[node], self.stage_of[node] = host, host.body
        return True

    def _merge_rows(self, group: Group, host: Group, needs: list[tuple[Group, Read]]) -> bool:
        """They run where the host did if the group's inputs are ready by then, or later if nothing waits for it."""
        is_ready = all(source.position <= host.position for source, _ in needs)
        # An optimizer's update may follow a backward pass's reduction into its kernel.
        is_in_phase = group.site.phase == host.site.phase or (
            group.site.phase < host.site.phase and not frame_of(group)
        )
        if not self._has_rows or not is_in_phase or not (is_ready or host not in self._read):
            return False
        rows = joined(host, group, host.position if is_ready else group.position)
        if rows is None or len(nodes := list(rows.nodes())) > _MOST_NODES or len(rows.operands) >= self._max_operands:
            return False
        if host in self._read:
            self._read.add(rows)
        self.group_of |= dict.fromkeys(nodes, rows)
        self.stage_of |= dict.fromkeys(nodes, rows.body)
        return True

    def _source(self, read: Read, reader: Group) -> Group | None:
        source = self.group_of.get(read.source.base)
        return None if source is reader else source

    def _operands(self, node: Node) -> set[Node]:
        return {source for source in node.inputs if source.base.kind not in self._free_kinds}


def _anchor(group: Group, node: Node) -> None:
    group.anchor = node
    if group.body is not None:
        group.body.is_fixed = True
    if node.kind in (Kind.REDUCE, Kind.INSERT):
        group.feed = Stage(node.inputs[-1].shape, is_fixed=True)


def _latest_first(groups: Iterable[Group]) -> list[Group]:
    return sorted(set(groups), key=lambda group: -group.position)


def _strided(node: Node) -> set[Layout]:
    return {source.layout for source in node.inputs if not source.layout.is_contiguous}


def _buffers(group: Group) -> set[Node]:
    """The operands that are as large as the loop: reading one of them once for two maps saves memory traffic."""
    return {operand for operand in group.operands if operand.is_whole}
