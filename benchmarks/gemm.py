"""float32 matrix products beside NumPy's BLAS: `python benchmarks/gemm.py [SIZE ...]`."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import opencl_devices, race, report
from numpy.typing import NDArray
from threadpoolctl import threadpool_info

import portanet as pn


def operands(size: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((2, size, size), dtype=np.float32)


def with_numpy(size: int) -> Callable[[], object]:
    a, b = operands(size)
    out = np.empty_like(a)
    for pool in threadpool_info():
        print("NumPy's BLAS:", *[pool.get(key) for key in ("internal_api", "version", "architecture", "num_threads")])
    return lambda: np.matmul(a, b, out=out)


def with_portanet(size: int, device: str) -> Callable[[], object]:
    host_a, host_b = operands(size)
    a, b = pn.asarray(host_a, device=device), pn.asarray(host_b, device=device)
    np.testing.assert_allclose((a @ b).numpy(), host_a.astype(np.float64) @ host_b, atol=1e-5 * size**0.5)
    return lambda: (a @ b, pn.synchronize(device))


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or [1024, 2048]):
        rivals = {name: partial(with_portanet, size, device) for name, device in opencl_devices().items()}
        report(f"a @ b, {size}³", race({"NumPy": partial(with_numpy, size), **rivals}), operations=2 * size**3)
