"""Reductions along the same axes, with the maps between them, as one kernel: a softmax, a norm, or a user's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from portanet.compiler.groups import Group, Read, Stage
from portanet.compiler.nodes import Kind, Node
from portanet.layout import Axes, Layout, Shape, contiguous

_MOST_SWEEPS = 4  # each computes its terms from memory again


class Frame(NamedTuple):
    """Points in `shape`, whose rows run along `axes`. A node in it has a value for each point, or for each row."""

    shape: Shape
    axes: Axes

    @classmethod
    def of(cls, reduction: Node) -> "Frame":
        return cls(reduction.inputs[0].shape, reduction.detail[1])

    @property
    def kept(self) -> Shape:
        return tuple([1 if axis in self.axes else length for axis, length in enumerate(self.shape)])

    @property
    def spread(self) -> Layout:
        """How the points see a value that each row has."""
        return contiguous(self.kept).broadcast(self.shape)

    def address(self, layout: Layout) -> Layout | None:
        """The layout as the points see it, if they can."""
        if layout.size == prod(self.shape):
            return layout.reshape(self.shape)
        by_row = layout.reshape(self.kept) if layout.size == prod(self.kept) else None
        return by_row and by_row.broadcast(self.shape)

    def holds(self, nodes: Sequence[Node]) -> bool:
        """Whether the nodes, which come inputs first, read one another only at the same point or in the same row."""
        sweeps: dict[Node, int] = {}
        for node in nodes:
            for source in node.inputs:
                seen = self.address(source.layout)
                if seen is None or (source.base in sweeps and not self._is_own(source, seen)):
                    return False
            if node.kind is Kind.REDUCE and not self._has_the_rows_of(Frame.of(node)):
                return False
            sweeps[node] = max(sweeps.get(each.base, 0) for each in node.inputs) + (node.kind is Kind.REDUCE)
        dtypes = {node.dtype.arithmetic for node in nodes if node.kind is Kind.REDUCE}
        is_ordered = any(each.base in sweeps for node in nodes for each in node.after)
        return len(dtypes) == 1 and max(sweeps.values()) < _MOST_SWEEPS and not is_ordered

    def _has_the_rows_of(self, other: "Frame") -> bool:
        return prod(other.shape) == prod(self.shape) and other.spread.reshape(self.shape) == self.spread

    def _is_own(self, source: Node, seen: Layout) -> bool:
        return seen == self.address(source.base.layout) and source.dtype is source.base.dtype


@dataclass(eq=False, kw_only=True)
class RowGroup(Group):
    """Its `body` holds the reductions too."""

    frame: Frame

    @property
    def time(self) -> int:
        return max(node.serial for node in self.nodes() if node.kind is Kind.REDUCE)

    def reads_of(self, node: Node, stage: Stage | None) -> Iterator[Read]:
        yield from (Read(source, self.body) for source in node.inputs)
        yield from (Read(source, None, needs_value=False) for source in node.after)

    def overwritable(self) -> list[Node]:
        """See `RowSpec`. With a store at every point, a row's own values may be read after another part wrote them."""
        size = max([node.layout.size for node in self.stores], default=0)
        sources = [source for node in self.nodes() for source in node.inputs]
        elsewhere = {source.base for source in sources if not source.is_whole or source.layout.size != size}
        return list(dict.fromkeys(source.base for source in sources if source.base not in elsewhere))


def frame_of(group: Group) -> Frame | None:
    if isinstance(group, RowGroup):
        return group.frame
    return Frame.of(group.anchor) if group.anchor and group.anchor.kind is Kind.REDUCE else None


def joined(first: Group, second: Group, position: int) -> RowGroup | None:
    """The two as one, if each is a map, a reduction or already several, and they fit one frame."""
    frames = [frame for frame in map(frame_of, (first, second)) if frame]
    if any(group.anchor and group.anchor.kind is not Kind.REDUCE for group in (first, second)):
        return None
    nodes = sorted([*first.nodes(), *second.nodes()], key=lambda node: node.serial)
    frame = next((frame for frame in frames if frame.holds(nodes)), None)
    return frame and RowGroup(
        position, Stage(frame.shape, True, nodes), operands=first.operands | second.operands, frame=frame
    )
