"""Matrices large enough to be cut into blocks, and the errors of linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet.testing import gradcheck

rng = np.random.default_rng(0)


def positive_definite(*shape):
    a = rng.standard_normal((*shape, 2 * shape[-1]))
    return a @ a.mT / shape[-1]


@pytest.mark.parametrize("size", [31, 32, 33, 150])
def test_blocked_factors_and_solves_ignore_the_other_triangle(each_engine, size):
    a, b = positive_definite(2, size), rng.standard_normal((size, 11))
    garbage = np.triu(np.full((size, size), np.nan), 1)
    factor = pn.cholesky(pn.asarray(a + garbage))
    assert_allclose(factor, np.linalg.cholesky(a), atol=1e-12)
    assert_allclose(pn.linalg.cholesky_solve(pn.asarray(b), factor + garbage), np.linalg.solve(a, b), atol=1e-11)


def test_the_opencl_engine_factors_with_its_own_kernels(opencl):
    with pn.profile() as profile:
        pn.cholesky(pn.asarray(positive_definite(64)))
    names = [kernel.name for kernel in profile.kernels]
    assert (names.count("cholesky"), names.count("triangularsolve")) == (2, 1)


@pytest.mark.long
def test_blocked_derivatives(cpu):
    a, b = positive_definite(40), rng.standard_normal((40, 2))
    assert gradcheck(lambda a, b: pn.linalg.cholesky_solve(b, pn.cholesky((a + a.T) / 2)), a, b) < 1e-6


@pytest.mark.parametrize("size", [70, pytest.param(150, marks=pytest.mark.long)])
def test_elimination_pivots(each_engine, size):
    a = np.random.default_rng(size).standard_normal((3, size, size))
    a[:, 0, 0] = 0
    assert_allclose(pn.linalg.inv(pn.asarray(a)), np.linalg.inv(a), atol=1e-9)
    assert_allclose(pn.linalg.slogdet(pn.asarray(a)), np.linalg.slogdet(a), rtol=1e-12)
    a[1, :, size - 3] = 0
    assert pn.linalg.det(pn.asarray(a))[1] == 0
    with pytest.raises(pn.linalg.LinAlgError, match=f"its column {size - 3} depends"):
        pn.linalg.inv(pn.asarray(a))


def test_errors_are_raised_at_the_call(engine):
    indefinite = np.eye(40)
    indefinite[35, 35] = -1
    with pytest.raises(pn.linalg.LinAlgError, match="not positive definite, as row 35 shows"):
        pn.cholesky(pn.asarray(indefinite))
    with pytest.raises(pn.linalg.LinAlgError, match="zero on its diagonal in row 1"):
        pn.triangular_solve(pn.asarray(np.diag([1.0, 0.0])), pn.asarray(np.ones((2, 11))))
    assert_allclose(pn.cholesky(pn.asarray(np.abs(indefinite))), np.eye(40))


def test_under_jit_the_error_waits_for_a_read(cpu):
    result = pn.jit(pn.linalg.inv)(pn.ones((2, 2)))
    with pytest.raises(pn.linalg.LinAlgError, match="inv: the matrix is singular"):
        result.numpy()
