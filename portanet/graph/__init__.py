"""Fronts on the compiler."""

__all__: list[str] = []
