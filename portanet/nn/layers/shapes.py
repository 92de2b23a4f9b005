"""Layers that only rearrange or resize."""

__all__: list[str] = []
