"""The norms and position encodings."""

from portanet.conformance.record import Described

RECORDS: list[Described] = []
