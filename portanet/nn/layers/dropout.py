"""Dropout as a layer."""

__all__: list[str] = []
