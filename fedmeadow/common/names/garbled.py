"""Words that no Western language has, which show that a file is in another code page."""

# ruff: noqa: RUF001 - these signs are meant

import re

_SIGN = r"[^\0-\x7f\s«»“”„‘’…–—•·]"
_GARBLED = re.compile(
    rf"""
    # Another script, such as Cyrillic, Greek or Chinese
    (?![äöüåßÄÖÜÅ]{{3}}) {_SIGN}{{3}} | (?<!\w) [À-ÿ]{{2}} (?!\w)
    # UTF-8, in a file that is only partly so
    | [ÃÂ] [\x80-¿Œ-Ÿ‚-›] | ï»¿
    # Polish or Slovak
    | [³¹¾¼¯¥£¦¨ƒ‚†‡ˆ‰Ÿ] [a-zà-ÿ] | [^\W\d] [¿¹¯¼¾ƒŸ] | [aeiouyó] [³æ] (?!\w) | [a-z] œ [cmnw]
    # Czech, Croatian or Slovene
    | [ìù] [a-zà-ÿ] | ø [eíá] [dkps] | ø [íá] | [èÈ] [aeiouáí]
    # Turkish, Baltic or Hungarian; or rightly Icelandic or Estonian
    | [ðþýÐÞÝ] | õ (?!e)
    """,
    re.VERBOSE,
)


def garbled_word(text: str) -> str | None:
    """Return the first such word of a text that was read as Windows-1252."""
    words = dict.fromkeys(re.findall(r"(?<![^\s,;|/\\])[^\s,;|/\\]*[^\0-\x7f][^\s,;|/\\]*", text))
    return next((word[:40] for word in words if _GARBLED.search(word)), None)
