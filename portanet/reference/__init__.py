"""What each op means, in plain NumPy, where no NumPy function says so already.

Floats arrive as `float64` and integers in their own dtype. Nothing here shares code with an op or an engine.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Axes: TypeAlias = int | tuple[int, ...] | None

__all__ = ["Array", "Axes"]
