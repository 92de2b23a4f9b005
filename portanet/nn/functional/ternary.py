"""Affine maps with ternary weights."""

__all__: list[str] = []
