"""Finds the model and the tokenizer that a command's MODEL argument names."""

import portanet as pn
from portanet.errors import ArgumentError
from portanet.models.language import LanguageModel
from portanet.models.pretrained import from_pretrained
from portanet.models.tokenizer import Tokenizer, load_tokenizer


def load_text_model(source: str, precision: pn.Precision | str = "f32") -> tuple[LanguageModel, Tokenizer]:
    """The language model in a folder or on the hub, in eval mode, and its tokenizer."""
    model = from_pretrained(source, precision)
    if not isinstance(model, LanguageModel):
        raise ArgumentError(f"{source} is a {type(model).__name__}, not a language model; try `portanet predict`")
    return model, load_tokenizer(source)
