"""Puts groups in the order that they run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from portanet.compiler.groups import Group
from portanet.compiler.nodes import Node


def order(groups: Sequence[Group], heirs: Mapping[Node, Node]) -> list[Group]:
    """Run each group when its anchor was asked for, with whatever it needs first.

    Fusion leaves a weight's gradient beside the update, at the end of the step. Going back to the anchor's own time
    frees the activations that it reads. `heirs` maps a node to the input that it may overwrite, whose readers go first.

    A group waits, though, for any later anchor that it needs. A tied weight's first gradient is fused with the sum that
    needs its last, and would otherwise run the whole backward pass ahead of the other weights' gradients.
    """
    group_of = {node: group for group in groups for node in group.nodes()}
    needs: dict[Group, list[Group]] = {}
    readers: defaultdict[Node, list[Group]] = defaultdict(list)
    last_anchor: dict[Group, int] = {}
    for group in groups:
        sources = dict.fromkeys(read.source.base for read in group.reads())
        needs[group] = [group_of[source] for source in sources if group_of.get(source, group) is not group]
        needs[group] += [reader for node in group.stores if node in heirs for reader in readers[heirs[node]]]
        last_anchor[group] = max([group.time if group.anchor else 0, *(last_anchor.get(n, 0) for n in needs[group])])
        for source in sources:
            readers[source].append(group)

    ordered: dict[Group, None] = {}
    for wanted in sorted(groups, key=lambda group: max(group.time, last_anchor[group])):
        path = [(wanted, iter(needs[wanted]))]
        while path:
            group, remaining = path[-1]
            needed = next((each for each in remaining if each not in ordered), None)
            if needed is None:
                ordered[group] = None
                path.pop()
            else:
                path.append((needed, iter(needs[needed])))
    return list(ordered)
