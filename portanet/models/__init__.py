"""Ready-made models, and pretrained ones."""

from portanet.models.classifier import ImageClassifier
from portanet.models.conversation import Conversation
from portanet.models.gpt2 import GPT2, GPT2Config
from portanet.models.language import LanguageModel
from portanet.models.llama import Llama, LlamaConfig
from portanet.models.peft import load_adapters, save_adapters
from portanet.models.pretrained import from_pretrained
from portanet.models.resnet import ResNet, ResNetConfig
from portanet.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "GPT2",
    "Conversation",
    "GPT2Config",
    "ImageClassifier",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "Tokenizer",
    "from_pretrained",
    "load_adapters",
    "load_tokenizer",
    "save_adapters",
]
