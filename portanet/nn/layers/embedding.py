"""Tables of vectors."""

__all__: list[str] = []
