"""Teach a pretrained ResNet your own classes: python examples/transfer_learning.py FOLDER

FOLDER holds a folder of photos for each class. This is a loop to adapt, which trains a new head on photos held in
memory. `portanet train images FOLDER --from MODEL` fine-tunes every layer, on any number of photos.
"""

import argparse
from pathlib import Path

import numpy as np

import portanet as pn
from portanet import nn, optim
from portanet.data import Loader, read_photo
from portanet.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a ResNet on the Hugging Face hub, or in a folder")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--last-stage", action="store_true", help="also fine-tune the last stage, which needs more photos")
parser.add_argument("--out", default="transferred.safetensors")
options = parser.parse_args()

paths = sorted(path for path in options.folder.glob("*/[!.]*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
classes = sorted({path.parent.name for path in paths})
if len(classes) < 2:
    parser.error(f"{options.folder} needs a folder of JPEG or PNG photos for each of two classes or more")

# Freeze what was learnt on ImageNet, and put a new head on it. The model stays in eval mode, so that the batch norms
# keep their statistics.
pn.manual_seed(0)
model = pn.models.from_pretrained(options.model).requires_grad_(False)
model.fc = nn.Linear(model.num_features, len(classes))
model.layer4.requires_grad_(options.last_stage)
optimizer = optim.Adam([{"params": model.fc.parameters()}, {"params": model.layer4.parameters(), "lr": 1e-4}], lr=3e-3)

config = model.config
photos = np.stack([read_photo(path, config.image_size, config.crop_pct, config.interpolation) for path in paths])
labels = np.array([classes.index(path.parent.name) for path in paths])
held_out, training = np.split(pn.randperm(len(paths)).numpy(), [max(1, len(paths) // 5)])
training_batches = Loader(photos[training], labels[training], batch_size=options.batch_size, shuffle=True)
held_out_batches = Loader(photos[held_out], labels[held_out], batch_size=options.batch_size)


@pn.jit
def step(pixels, targets):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(model.normalize(pixels)), targets)
    loss.backward()
    optimizer.step()
    return loss


@pn.jit
def count_right(pixels, targets):
    with pn.no_grad():
        return (model(model.normalize(pixels)).argmax(axis=1) == targets).sum()


for epoch in range(1, options.epochs + 1):
    losses = [step(*batch).item() for batch in training_batches]
    right = sum(count_right(*batch).item() for batch in held_out_batches)
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}, {right} of {len(held_out)} held-out photos right")

pn.save({"classes": classes, "weights": model.state_dict()}, options.out)
