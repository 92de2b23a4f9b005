"""Convolution and pooling."""

from portanet.conformance.record import Described

RECORDS: list[Described] = []
