"""The loops behind `portanet train`. They use nothing but portanet's public API, and are not part of it."""

__all__: list[str] = []
