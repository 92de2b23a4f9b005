"""Rewrites matrix-vector products that share their vector as reductions, which row fusion then makes one kernel.

In decoding, these are a layer's query, key and value projections.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from portanet.compiler.node_ops import ApplyOp, MatmulOp, ReduceOp
from portanet.compiler.nodes import Node, next_serial, view
from portanet.layout import Layout, Shape, contiguous


def matvecs_as_reductions(nodes: list[Node], roots: list[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes in topological order, and what each root became."""
    keys = {node: key for node in nodes if (key := _sibling_key(node))}
    counts = Counter(keys.values())
    siblings = {node for node, key in keys.items() if counts[key] > 1}
    if not siblings:
        return nodes, roots
    became: dict[Node, Node] = {}
    listed: list[Node] = []
    for node in nodes:  # all are numbered anew, to make room for the terms
        inputs, after = (tuple([became[each] for each in sources]) for sources in (node.inputs, node.after))
        if node in siblings:
            terms = _terms(node, *inputs)
            listed += [*terms.inputs, terms]
            became[node] = Node(ReduceOp("add", (len(node.shape),)), node.dtype, node.layout, (terms,), site=node.site)
        else:
            became[node] = replace(node, inputs=inputs, after=after, serial=next_serial()) if inputs else node
        listed.append(became[node])
    return listed, [became[root] for root in roots]


def _sibling_key(node: Node) -> Hashable:
    """What a product of a matrix and a vector shares with its siblings. None for any other node."""
    match node.op:
        case MatmulOp((rows,), (_,), (columns,), padding=None, quantization=None) if 1 in (rows, columns):
            return node.inputs[0 if rows == 1 else 1], node.shape, node.site.phase
    return None


def _terms(product: Node, a: Node, b: Node) -> Node:
    """The products that are summed: (*batch, rows, columns, depth)."""
    shape: Shape = (*product.shape, a.shape[-1])
    (*a_batch, a_row, a_deep), (*b_batch, b_deep, b_column) = a.layout.strides, b.layout.strides
    factors = (
        view(a, Layout(shape, (*a_batch, a_row, 0, a_deep), a.layout.offset)),
        view(b, Layout(shape, (*b_batch, 0, b_column, b_deep), b.layout.offset)),
    )
    return Node(ApplyOp("multiply"), product.dtype.arithmetic, contiguous(shape), factors, site=product.site)
