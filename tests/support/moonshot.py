"""A tiny tokenizer in the form of Kimi-K2's and Moonlight's: ranks for tiktoken, and remote code to split a text."""

import base64
import json

TEXT, IDS = "aB[EOT]", [10, 11, 17]
"""The ranks merge "aB", but the pattern starts a word at each capital. One id before [EOT] has no token."""
_RANKS = [*"0123456789", "a", "B", "aB", "<"]
_SPECIAL = {14: "[PAD]", 15: "[EOS]", 17: "[EOT]", 18: "[UNK]"}
_CODE = """
import base64
import pathlib
import re

from transformers import PreTrainedTokenizer


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 19

    def __init__(self, vocab_file, **settings):
        ranks = pathlib.Path(vocab_file).read_text().split()[::2]
        self.ids = {base64.b64decode(token).decode(): rank for rank, token in enumerate(ranks)} | {"[16]": 16}
        self.ids |= {str(token): index for index, token in settings["added_tokens_decoder"].items()}
        super().__init__(**settings)

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text):
        words = re.findall("[A-Z]?[^A-Z]*", text)
        return [part for word in words for part in ([word] if word in self.ids else word)]

    def _convert_token_to_id(self, token):
        return self.ids.get(token, self.ids["[UNK]"])

    def _convert_id_to_token(self, index):
        return next(token for token, own in self.ids.items() if own == index)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""


def write_tokenizer(folder):
    lines = (f"{base64.b64encode(token.encode()).decode()} {rank}\n" for rank, token in enumerate(_RANKS))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
        "added_tokens_decoder": {index: {"content": token, "special": True} for index, token in _SPECIAL.items()},
        "chat_template": "{% for m in messages %}" + TEXT + "{{ m.content }}{% endfor %}",
        "pad_token": "[PAD]",
        "eos_token": "[EOS]",
        "unk_token": "[UNK]",
    }
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_moonshot.py").write_text(_CODE)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
