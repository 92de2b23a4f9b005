"""Weights of −1, 0 and +1."""

__all__: list[str] = []
