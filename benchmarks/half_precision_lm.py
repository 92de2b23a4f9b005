"""How closely each half-precision preset follows `f32`: `python benchmarks/half_precision_lm.py TEXT_FILE`.

A small causal transformer learns to predict the file's next byte, from the same weights and batches under each preset.
The figure is the mean training loss of the last steps. The exit status is 1 if one is more than 2% from that of `f32`.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np

import portanet as pn
from portanet import nn, optim
from portanet.nn import functional as F

HALF_PRESETS = ("mixed_f16", "mixed_bf16", "f16", "bf16")
WIDTH, HEADS, BLOCKS, CONTEXT, BATCH = 64, 4, 2, 64, 16
STEPS, LAST_STEPS, RATE = 300, 20, 2e-3
TOLERANCE = 0.02


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(BLOCKS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, tokens: pn.Tensor) -> pn.Tensor:
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(x)


def final_loss(text: bytes, preset: str) -> float:
    alphabet, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    pn.manual_seed(0)
    with pn.use_precision(preset):
        model = LanguageModel(len(alphabet))
    optimizer = optim.AdamW(model.parameters(), lr=RATE)
    scaler = optim.GradScaler(enabled=model.precision.compute is pn.float16)

    @pn.jit
    def step(windows: pn.Tensor) -> pn.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    starts = np.random.default_rng(0).integers(0, len(tokens) - CONTEXT, (STEPS, BATCH, 1))
    losses = [step(pn.asarray(tokens[each + np.arange(CONTEXT + 1)])).item() for each in starts]
    return statistics.fmean(losses[-LAST_STEPS:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="any text")
    path = parser.parse_args().file
    if not path.is_file() or len(text := path.read_bytes()) <= CONTEXT:
        parser.error(f"{path} is not a file of more than {CONTEXT} bytes")
    expected = final_loss(text, "f32")
    print(f"On {pn.asarray(0).device.info.name}\n{'f32':<11}{expected:.4f}", flush=True)
    gaps = []
    for preset in HALF_PRESETS:
        loss = final_loss(text, preset)
        gaps.append(loss / expected - 1)
        print(f"{preset:<11}{loss:.4f}  {gaps[-1]:+.2%}", flush=True)
    sys.exit(not all(abs(gap) <= TOLERANCE for gap in gaps))
