"""Ops on the bits of integers."""

import numpy as np

from portanet.conformance.record import BITS, INTEGERS
from portanet.conformance.records.elementwise import binary, unary
from portanet.reference import integers

RECORDS = [
    binary("bitwise_and", np.bitwise_and, dtypes=BITS),
    binary("bitwise_or", np.bitwise_or, dtypes=BITS),
    binary("bitwise_xor", np.bitwise_xor, dtypes=BITS),
    unary("bitwise_invert", np.invert, dtypes=BITS),
    binary("bitwise_left_shift", integers.left_shift, dtypes=INTEGERS),
    binary("bitwise_right_shift", integers.right_shift, dtypes=INTEGERS),
    binary("logical_right_shift", integers.logical_right_shift, dtypes=INTEGERS),
    unary("clz", integers.clz, dtypes=INTEGERS),
    unary("popc", integers.popc, dtypes=INTEGERS),
]
