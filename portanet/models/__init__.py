"""Ready-made models, and pretrained ones."""

from portanet.models.classifier import ImageClassifier
from portanet.models.gpt2 import GPT2, GPT2Config
from portanet.models.language import LanguageModel
from portanet.models.llama import Llama, LlamaConfig
from portanet.models.pretrained import from_pretrained
from portanet.models.resnet import ResNet, ResNetConfig
from portanet.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "GPT2",
    "GPT2Config",
    "ImageClassifier",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "Tokenizer",
    "from_pretrained",
    "load_tokenizer",
]
