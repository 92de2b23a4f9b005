"""What the GPU loops ask of an engine, and what they give it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar, Generic, NamedTuple

from portanet.dtypes import DType
from portanet.engines.codegen.schedule import Source
from portanet.engines.codegen.writer import KernelWriter, Point
from portanet.engines.scalar import Operand, Reduction
from portanet.engines.specs import KernelSpec

ITEMS_PER_MULTIPROCESSOR = 2048  # enough work-items in flight to hide a compute unit's memory latency


class Draft(NamedTuple):
    """A kernel's statements, to run in a grid of `groups` work-groups.

    The engine declares three indices before them: `group` and `group_y`, the group's place in that grid, and
    `local_id`. If there is a `shared` dtype, it also declares `partials`, in local memory, with one for each work-item.
    """

    spec: KernelSpec
    writer: KernelWriter
    lines: list[str]
    groups: tuple[int, int]
    shared: DType | None = None


class Team(NamedTuple):
    """The work-items that share a row. Each knows its place in the team as `member`."""

    size: int
    stride: int = 1
    """Between the local ids of its members."""
    lanes: int = 1
    """The terms that each takes at a time."""

    @property
    def step(self) -> int:
        return self.size * self.lanes


class Target(ABC, Generic[Source]):
    vector_lanes: ClassVar[int] = 1
    """The neighbouring elements that a work-item takes at once where it can. Over 1 needs a dialect with vectors."""
    most_unrolled: ClassVar[int] = 8
    """The loads along a row that a work-item starts before it uses any."""

    @property
    @abstractmethod
    def group_size(self) -> int:
        """The work-items in a group, a power of two."""

    @property
    @abstractmethod
    def multiprocessors(self) -> int:
        """About how many work-groups run at once."""

    @property
    @abstractmethod
    def barrier(self) -> str:
        """The statement at which a group's work-items wait for one another, and for their writes to local memory."""

    @abstractmethod
    def writer(self, spec: KernelSpec) -> KernelWriter:
        """A new writer, in the engine's dialect."""

    @abstractmethod
    def source(self, draft: Draft) -> Source:
        """The draft as a kernel."""

    def team_reduction(
        self, writer: KernelWriter, team: Team, reduction: Reduction, dtype: DType, total: str
    ) -> list[str]:
        """The statements that give every member of a team the reduction of their variables named `total`.

        This is a tree reduction in local memory: the team halves its totals until one is left, which they all take.
        """
        dialect = writer.dialect()
        mine = dialect.element("partials", "local_id")
        add_pair = [
            dialect.declare("left", dtype, mine),
            dialect.declare("right", dtype, dialect.element("partials", f"local_id + apart * {team.stride}")),
            dialect.assign(mine, writer.apply(reduction, dtype, "left", "right")),
        ]
        halve = [*dialect.branch("member < apart", add_pair), self.barrier, dialect.assign("apart", "apart / 2")]
        halving = [
            dialect.declare_index("apart", str(team.size // 2), varies=True),
            *dialect.repeat("apart > 0", halve),
        ]
        return [
            dialect.assign(mine, total),
            self.barrier,
            *dialect.scope(halving),
            dialect.assign(total, dialect.element("partials", f"local_id - member * {team.stride}")),
            self.barrier,
        ]

    def aligned_loads(
        self, writer: KernelWriter, operands: Collection[Operand], point: Point
    ) -> tuple[str, Mapping[Operand, str]] | None:
        """A condition that these operands' first vectors are aligned, and their faster loads for when it holds."""
        return None
