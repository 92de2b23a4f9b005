"""Looks up vectors."""

__all__: list[str] = []
