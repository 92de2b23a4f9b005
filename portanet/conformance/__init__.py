"""Tests any engine against NumPy, from one record an op. docs/conformance.md is the manual.

pytest imports this package to reach `plugin` in every project that has portanet installed, so it imports nothing.
"""

__all__: list[str] = []
