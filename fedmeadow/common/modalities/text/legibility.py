"""Whether a tokenizer knows the script of a text."""

import json
import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import Any

_MOST_LOST = 1 / 3  # of a text's words
_SHORTEST_SPELT = 4  # letters
_TOKENS_A_LETTER = 0.8
# In these scripts one sign is a word or a syllable, and so rightly a token.
_SIGNS = re.compile("CJK|HIRAGANA|KATAKANA|HANGUL")


def is_unreadable(text: str, tokenizer: Any) -> bool:
    """Say whether much of a text becomes unknown tokens, or is spelt out letter by letter."""
    if text.isascii():
        return False
    encoded = tokenizer.encode(text, add_special_tokens=False)
    unknown = _unknown_token(tokenizer)
    lengths = Counter(encoded.word_ids)
    with_unknown = {
        word for word, token in zip(encoded.word_ids, encoded.ids, strict=True) if token == unknown
    }
    words = 0
    lost = 0
    for word, tokens in lengths.items():
        letters = _letters(text, encoded.word_to_chars(word))
        words += bool(letters)
        if not letters.isascii():
            lost += word in with_unknown or _is_spelt_out(letters, tokens)
    return lost > _MOST_LOST * words


def _letters(text: str, span: tuple[int, int]) -> str:
    return "".join(filter(str.isalpha, text[slice(*span)]))


def _is_spelt_out(letters: str, tokens: int) -> bool:
    if _SIGNS.match(unicodedata.name(letters[0], "")):
        return tokens > 1.5 * len(letters)  # as bytes
    return len(letters) >= _SHORTEST_SPELT and tokens >= _TOKENS_A_LETTER * len(letters)


@lru_cache(maxsize=4)
def _unknown_token(tokenizer: Any) -> int | None:
    """Each kind of tokenizer names it in its own way, and one of bytes has none."""
    model = json.loads(tokenizer.to_str())["model"]
    number: int | None = model.get("unk_id")
    return tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else number
