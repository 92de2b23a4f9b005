"""Train a small convolutional network on digits: python examples/classifier.py"""

import portanet as pn
from portanet import nn, optim
from portanet.data import Loader, load_mnist
from portanet.nn import functional as F

pn.manual_seed(0)
data = load_mnist()
loader = Loader(data.train_images, data.train_labels, batch_size=50, shuffle=True)

model = nn.Sequential(nn.Conv2d(1, 8, kernel_size=4, stride=3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 9 * 9, 10))
optimizer = optim.Adam(model.parameters(), lr=1e-2)


def logits(images):
    return model(images[:, None] / 255)


@pn.jit
def step(images, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(logits(images), labels)
    loss.backward()
    optimizer.step()
    return loss


for epoch in (1, 2):
    losses = [step(images, labels) for images, labels in loader]
    with pn.no_grad():
        accuracy = (logits(pn.asarray(data.test_images)).argmax(axis=1) == data.test_labels).mean().item()
    print(f"epoch {epoch}: loss {pn.stack(losses).mean().item():.3f}, test accuracy {accuracy:.1%}")
