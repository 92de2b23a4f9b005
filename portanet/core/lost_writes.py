"""Warns of a write that nothing ever reads, as in `x[i][j] = v`, which changes only the copy `x[i]`.

The written value is swapped for one that notices being read, so no other value pays for this.
"""

import sys
import warnings
from collections.abc import Hashable

from portanet.compiler.nodes import Node
from portanet.core.callers import users_line
from portanet.core.values import Stored, Traced, Value
from portanet.errors import PortanetWarning
from portanet.layout import Layout

INDEXING = (
    "indexing gives a new tensor, so the one that was indexed did not change; "
    "write x[i, j] = v for x[i][j] = v, and x[:4] = 0 for zeros_(x[:4])"
)
STATE_DICT = (
    "state_dict() is a snapshot, so the module did not change; "
    "pass the changed dict to load_state_dict, or write to the parameter under pn.no_grad()"
)
TEMPORARY = (
    "a transpose, a reshape or a detach() is a new tensor, so the one that it came from did not change; "
    "write to that one, under pn.no_grad() if it is a parameter"
)


class _Alarm:
    """Warns when it is garbage collected, unless a read has disarmed it.

    The last write to a named tensor often goes unread. So a `TEMPORARY` warns only if it dies on the writing line.
    """

    is_armed = False

    def __init__(self, advice: str) -> None:
        self._place = users_line()
        self._advice = advice
        self.is_armed = True

    def __del__(self) -> None:
        if self.is_armed and not sys.is_finalizing() and (self._advice != TEMPORARY or users_line() == self._place):
            warnings.warn_explicit(f"this write was never read: {self._advice}", PortanetWarning, *self._place)


class _UnreadStored(Stored):
    __slots__ = ("alarm",)
    alarm: _Alarm

    def view(self, layout: Layout) -> Stored:
        self.alarm.is_armed = False
        return super().view(layout)

    def signature(self) -> Hashable:
        self.alarm.is_armed = False
        return super().signature()


class _UnreadTraced(Traced):
    __slots__ = ("_node", "alarm")
    alarm: _Alarm

    @property
    def node(self) -> Node:
        self.alarm.is_armed = False
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._node = node


def warn_if_unread(value: Value, advice: str) -> Value:
    """The same value, which warns with `advice` if it is dropped before anything reads it."""
    marked: _UnreadStored | _UnreadTraced
    if isinstance(value, Traced):
        marked = _UnreadTraced(value.node, value.trace, value.device)
    elif isinstance(value, Stored):
        marked = _UnreadStored(value.storage, value.dtype, value.layout, value.device)
    else:
        return value
    marked.alarm = _Alarm(advice)
    return marked
