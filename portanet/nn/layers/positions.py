"""Position encodings."""

__all__: list[str] = []
