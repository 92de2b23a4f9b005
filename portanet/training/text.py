"""Trains a language model to predict each next token of a text, or of the replies in some chats."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet import optim
from portanet.errors import ArgumentError
from portanet.models import GPT2, GPT2Config, LanguageModel, text_file
from portanet.training.corpus import Chats, Corpus
from portanet.training.trainer import IGNORED, Trainer, spans

_ENOUGH_WINDOWS = 2**20
_LONGEST_WARM_UP = 100
_LAST_RATE = 0.05  # as a share of the highest


def small_gpt(vocabulary: int, *, context: int, blocks: int, width: int, heads: int, dropout: float) -> GPT2:
    """GPT-2's initial weights suit its width of 768. These keep their gain at any other."""
    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=context,
        n_layer=blocks,
        n_embd=width,
        n_head=heads,
        embd_pdrop=dropout,
        attn_pdrop=0.0,
        resid_pdrop=dropout,
        initializer_range=GPT2Config.initializer_range * math.sqrt(GPT2Config.n_embd / width),
    )
    return GPT2(config)


class _SlidingWindows:
    """Every run of `context` tokens in a text. If it is so long that shuffling them all would be a burden, fewer."""

    def __init__(self, corpus: Corpus, context: int) -> None:
        if len(corpus.train) <= context or len(corpus.validation) < 2:
            raise ArgumentError(
                f"the text has {len(corpus.train)} tokens to train on and {len(corpus.validation)} to validate on, and "
                f"needs {context + 1} and 2; give more text, or a smaller --context"
            )
        self._stride = min(max(len(corpus.train) // _ENOUGH_WINDOWS, 1), context)
        self._tokens, self._offsets = pn.asarray(corpus.train), pn.asarray(np.arange(context + 1))
        self._validation, self._context = corpus.validation, context
        self.count, self.mean_targets = (len(corpus.train) - context - 1) // self._stride + 1, float(context)

    def take(self, indices: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        windows = self._tokens[indices[:, None] * self._stride + self._offsets]
        return windows[:, :-1], windows[:, 1:]

    def held_out(self, batch_size: int, most_batches: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Whole batches, since a ragged one would have to be compiled too."""
        length = min(self._context, len(self._validation) - 1)
        available = (len(self._validation) - 1) // length
        count = min(available // batch_size, most_batches) * batch_size or available
        starts = np.arange(count) * available // count * length
        windows = np.stack([self._validation[start : start + length + 1] for start in starts])
        return windows[:, :-1], windows[:, 1:]


class _PaddedWindows:
    """A chat a window, or several if it is too long. They are stored end to end, and padded as they are taken."""

    def __init__(self, chats: Chats, context: int) -> None:
        windows, self._validation = (
            [window for each in examples for window in each.windows(context)]
            for examples in (chats.train, chats.validation)
        )
        lengths = np.array([len(each.inputs) for each in windows])
        inputs, targets = (np.concatenate(each) for each in zip(*[(x.inputs, x.targets) for x in windows], strict=True))
        self._inputs, self._targets = pn.asarray(inputs), pn.asarray(targets)
        self._starts, self._lengths = pn.asarray(lengths.cumsum() - lengths), pn.asarray(lengths)
        self._offsets, self._context = pn.asarray(np.arange(context)), context
        self.count, self.mean_targets = len(windows), int(np.count_nonzero(targets != IGNORED)) / len(windows)

    def take(self, indices: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        is_inside = self._offsets < self._lengths[indices][:, None]
        places = self._starts[indices][:, None] + pn.where(is_inside, self._offsets, 0)
        return self._inputs[places], pn.where(is_inside, self._targets[places], IGNORED)

    def held_out(self, batch_size: int, most_batches: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Rows with no target fill the last batch, since a ragged one would have to be compiled too."""
        available = len(self._validation)
        count = min(available, most_batches * batch_size)
        shape = (-(-count // batch_size) * batch_size, self._context)
        inputs, targets = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        for row in range(count):
            window = self._validation[row * available // count]
            inputs[row, : len(window.inputs)], targets[row, : len(window.inputs)] = window.inputs, window.targets
        return inputs, targets


class TextTrainer(Trainer):
    """AdamW with gradient clipping, a linear warm-up to `lr` and a cosine decay. Only matrices have weight decay.

    An example is a window of `context` tokens. A score is taken every `eval_every` steps, on the same windows each
    time: at most `eval_batches` batches of them, spread evenly over the validation data.
    """

    model: LanguageModel
    counts_epochs = False

    def __init__(
        self,
        model: LanguageModel,
        origin: text_file.Origin,
        corpus: Corpus | Chats,
        *,
        context: int,
        steps: int,
        batch_size: int,
        lr: float,
        seed: int,
        eval_every: int,
        eval_batches: int,
        accumulate: int = 1,
    ) -> None:
        if context > model.context_length:
            raise ArgumentError(
                f"the model reads at most {model.context_length} tokens at once; lower --context to that"
            )
        self._windows = (
            _SlidingWindows(corpus, context) if isinstance(corpus, Corpus) else _PaddedWindows(corpus, context)
        )
        windows = self._windows.count
        super().__init__(
            model,
            _schedule(model, lr, steps),
            examples=windows,
            batch_size=batch_size,
            steps=steps,
            round_length=eval_every,
            seed=seed,
            drop_last=windows > batch_size,
            accumulate=accumulate,
            clip=1.0,
        )
        self._origin, (inputs, targets) = origin, self._windows.held_out(batch_size, eval_batches)
        parts = spans(len(inputs), math.ceil(batch_size / accumulate))
        self._validation = [(pn.asarray(inputs[part]), pn.asarray(targets[part])) for part in parts]

    def _examples(self, indices: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        return self._windows.take(indices)

    def _loss(self, inputs: pn.Tensor, targets: pn.Tensor) -> pn.Tensor:
        """Every target has one weight, whatever else is in its batch. So parts and ranks change no gradient."""
        return self.model.losses(inputs, targets)[0] / (len(inputs) * self._windows.mean_targets)

    def _totals(self, inputs: pn.Tensor, targets: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        return self.model.losses(inputs, targets)

    def _held_out(self) -> Iterator[tuple[pn.Tensor, pn.Tensor]]:
        return iter(self._validation)

    def model_file(self) -> dict[str, Any]:
        return text_file.to_dict(self.model, self._origin)

    def load_weights(self, model_file: Mapping[str, Any]) -> None:
        if "adapters" in model_file:
            self.model.load_state_dict(self.model.state_dict() | model_file["adapters"])
        else:
            self.model.load_state_dict(model_file["weights"])


def _schedule(model: LanguageModel, lr: float, steps: int) -> optim.lr_scheduler.LambdaLR:
    warm_up = min(steps // 10, _LONGEST_WARM_UP)

    def share(step: int) -> float:
        if step < warm_up:
            return (step + 1) / warm_up
        return _LAST_RATE + (1 - _LAST_RATE) * (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2

    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim >= 2], "weight_decay": 0.1},
        {"params": [each for each in trained if each.ndim < 2], "weight_decay": 0.0},
    ]
    return optim.lr_scheduler.LambdaLR(optim.AdamW(groups, lr=lr, betas=(0.9, 0.99)), share)
