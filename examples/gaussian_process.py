"""Fit a Gaussian process by differentiating through `cholesky`: python examples/gaussian_process.py"""

import portanet as pn
from portanet import nn, optim

pn.manual_seed(0)
x = pn.rand(60) * 6
y = pn.sin(2 * x) + 0.1 * pn.randn(60)

# The length scale, the signal's deviation and the noise's are learnt as logarithms, which keeps them positive.
logarithms = nn.Parameter(pn.zeros(3))
optimizer = optim.Adam([logarithms], lr=0.1)


def covariance(a, b):
    length, signal, _ = pn.exp(logarithms)
    return signal**2 * pn.exp(-0.5 * ((a[:, None] - b) / length) ** 2)


def factor():
    """L, where L·Lᵀ is the covariance K of the observations."""
    return pn.cholesky(covariance(x, x) + pn.exp(2 * logarithms[2]) * pn.eye(len(x)))


@pn.jit
def step():
    """Descend the negative log marginal likelihood, ½·yᵀK⁻¹y + ½·log det K."""
    optimizer.zero_grad()
    lower = factor()
    loss = 0.5 * y @ pn.linalg.cholesky_solve(y, lower) + pn.log(pn.linalg.diagonal(lower)).sum()
    loss.backward()
    optimizer.step()


for _ in range(80):
    step()
length, signal, noise = pn.exp(logarithms).tolist()
print(f"length scale {length:.2f}, signal {signal:.2f}, noise {noise:.2f} (truly 0.1)")

with pn.no_grad():
    new_x, lower = pn.linspace(0.5, 5.5, 6), factor()
    across = covariance(x, new_x)
    mean = across.T @ pn.linalg.cholesky_solve(y, lower)
    deviation = pn.sqrt(signal**2 - (across * pn.linalg.cholesky_solve(across, lower)).sum(axis=0))
for row in pn.stack([new_x, mean, deviation, pn.sin(2 * new_x)], axis=1).tolist():
    print("f({:.1f}) = {:+.2f} ± {:.2f} (truly {:+.2f})".format(*row))
