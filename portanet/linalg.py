"""Linear algebra on stacks of matrices. There is no QR, SVD or eigenvalue decomposition."""

from portanet.errors import LinAlgError
from portanet.ops.contractions import outer, tensordot, trace, vecdot
from portanet.ops.elimination import det, inv, slogdet, solve
from portanet.ops.products import matmul
from portanet.ops.statistics import vector_norm
from portanet.ops.triangular import cholesky, cholesky_solve
from portanet.ops.views import diagonal, matrix_transpose

__all__ = [
    "LinAlgError", "cholesky", "cholesky_solve", "det", "diagonal", "inv", "matmul", "matrix_transpose", "outer",
    "slogdet", "solve", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
