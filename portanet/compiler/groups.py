"""A fusion group is the nodes that become one kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from portanet.compiler.node_ops import InsertOp, ReduceOp
from portanet.compiler.nodes import Node, Site
from portanet.layout import Layout, Shape


@dataclass(eq=False)
class Loop:
    """Pointwise nodes that run in one loop. Their shapes may differ by a reshape."""

    shape: Shape
    is_fixed: bool = False
    """Whether the group's anchor dictates the loop's shape."""
    nodes: list[Node] = field(default_factory=list)
    strided: set[Layout] = field(default_factory=set)
    """The layouts that the nodes read and that not every reshape can follow."""

    def shape_with(self, shape: Shape, strided: set[Layout], *, is_fixed: bool = False) -> Shape | None:
        """A loop shape that suits both this loop and nodes of `shape` that read `strided`, if there is one."""
        if prod(shape) != prod(self.shape):
            return None
        if shape == self.shape:
            return shape
        if not is_fixed and all(layout.reshape(self.shape) for layout in strided):
            return self.shape
        if not self.is_fixed and all(layout.reshape(shape) for layout in self.strided):
            return shape
        return None


class Read(NamedTuple):
    """An edge into a group. If it has a `loop`, it is read element by element, so `source` could be computed there."""

    source: Node
    loop: Loop | None
    needs_value: bool = True


@dataclass(eq=False)
class Group:
    """An anchor, a node that is not pointwise, with the pointwise work before and after it.

    Only gathers share a group with other anchors.

    `prologue` computes a reduction's terms or an insert's updates. `body` is the epilogue, or with no anchor, a map.

        prologue ──▶ anchor ──▶ body
         x * x        sum       sqrt
    """

    position: int  # in an order that can run
    body: Loop | None = None
    anchors: list[Node] = field(default_factory=list)
    prologue: Loop | None = None
    operands: set[Node] = field(default_factory=set)
    """What the kernel may need an argument for."""
    results: list[Node] = field(default_factory=list)
    """Those of the anchor's further results that are used."""
    stores: list[Node] = field(default_factory=list)

    @property
    def anchor(self) -> Node | None:
        """The earliest. They join the group from the latest back."""
        return self.anchors[-1] if self.anchors else None

    @property
    def site(self) -> Site:
        return (self.anchor or next(self.nodes())).site

    @property
    def time(self) -> int:
        """When its work was asked for."""
        return self.anchor.serial if self.anchor else self.position

    def nodes(self) -> Iterator[Node]:
        for loop in filter(None, (self.body, self.prologue)):
            yield from loop.nodes
        yield from self.anchors
        yield from self.results

    def reads(self) -> Iterator[Read]:
        for loop in filter(None, (self.body, self.prologue)):
            for node in loop.nodes:
                yield from self.reads_of(node, loop)
        for anchor in self.anchors:
            yield from self.reads_of(anchor, None)

    def reads_of(self, node: Node, loop: Loop | None) -> Iterator[Read]:
        from_prologue = len(node.inputs) - 1 if isinstance(node.op, ReduceOp | InsertOp) else None
        for position, source in enumerate(node.inputs):
            reader = self.prologue if position == from_prologue else loop
            yield Read(source, reader if source.is_whole else None)
        for source in node.after:
            yield Read(source, None, needs_value=False)
