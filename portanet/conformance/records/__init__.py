"""One record for each public op, in a module for each family."""

from collections.abc import Sequence

from portanet.conformance.record import Described, RandomRecord, Record
from portanet.conformance.records import (
    arithmetic,
    attention,
    bits,
    comparisons,
    conversions,
    convolution,
    creation,
    functions,
    indexing,
    linalg,
    losses,
    manipulation,
    networks,
    norms,
    ordering,
    products,
    random,
    reductions,
    ternary,
)

FAMILIES: dict[str, Sequence[Described]] = {
    "arithmetic": arithmetic.RECORDS,
    "functions": functions.RECORDS,
    "comparisons": comparisons.RECORDS,
    "bits": bits.RECORDS,
    "conversions": conversions.RECORDS,
    "creation": creation.RECORDS,
    "manipulation": manipulation.RECORDS,
    "indexing": indexing.RECORDS,
    "reductions": reductions.RECORDS,
    "ordering": ordering.RECORDS,
    "products": products.RECORDS,
    "linalg": linalg.RECORDS,
    "networks": networks.RECORDS,
    "losses": losses.RECORDS,
    "norms": norms.RECORDS,
    "convolution": convolution.RECORDS,
    "attention": attention.RECORDS,
    "ternary": ternary.RECORDS,
    "random": random.RECORDS,
}
DESCRIBED = {record.name: record for records in FAMILIES.values() for record in records}
FAMILY_OF = {record.name: family for family, records in FAMILIES.items() for record in records}
RECORDS = {name: record for name, record in DESCRIBED.items() if isinstance(record, Record)}
RANDOM_RECORDS = {name: record for name, record in DESCRIBED.items() if isinstance(record, RandomRecord)}
