"""The loops behind `portanet train`. They are not part of the public API."""

__all__: list[str] = []
