"""Ternary weights."""

from portanet.conformance.record import Described

RECORDS: list[Described] = []
