"""Logistic regression as a symbolic graph: python examples/logistic_regression.py"""

import numpy as np

import portanet as pn
from portanet.nn import functional as F

# The graph comes first. Its variables have no shape until they are fed.
x, y, w, b = (pn.graph.var(name) for name in "xywb")
logits = x @ w + b
loss = pn.mean(F.softplus(logits) - y * logits)  # −log of the probability that sigmoid(logits) gives y
executor = pn.graph.Executor([loss, *pn.graph.gradient(loss, [w, b])])
print(f"loss = {loss}")

rng = np.random.default_rng(0)
true_weights, true_bias = np.array([2.0, -1.0, 0.5]), -0.5
features = rng.standard_normal((2000, 3), np.float32)
labels = (features @ true_weights + true_bias + rng.logistic(size=2000) > 0).astype(np.float32)

weights, bias = np.zeros(3, np.float32), np.float32(0)
for _ in range(100):
    value, weights_gradient, bias_gradient = executor.run({x: features, y: labels, w: weights, b: bias})
    weights, bias = weights - 2 * weights_gradient, bias - 2 * bias_gradient

print(f"loss {value:.3f}, weights {weights.round(2)}, bias {bias:.2f} (truly {true_weights} and {true_bias})")
