"""Helpers for training loops."""

__all__: list[str] = []
