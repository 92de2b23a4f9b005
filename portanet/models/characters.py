"""The tokenizer of a model that reads one character at a time."""

from collections.abc import Sequence
from pathlib import Path

from portanet.errors import ArgumentError
from portanet.models.tokenizer import Tokenizer, tokens_below
from portanet.models.tokenizer_files import TokenizerFiles, write_tokenizer_files


class CharacterTokenizer(Tokenizer):
    """A character's token is its position in `characters`."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self._tokens = {character: token for token, character in enumerate(characters)}

    def encode(self, text: str) -> list[int]:
        try:
            return [self._tokens[character] for character in text]
        except KeyError as error:
            raise ArgumentError(
                f"the model does not know the character {error.args[0]!r}, which was not in the text that it was "
                "trained on; leave it out"
            ) from None

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens_below(len(self.characters), tokens))

    def save(self, folder: Path) -> None:
        """As byte-pair encoding with no merges."""
        model = {"type": "BPE", "vocab": self._tokens, "merges": []}
        pipeline = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
        write_tokenizer_files(folder, TokenizerFiles(pipeline, [], {}, {}, {}))
