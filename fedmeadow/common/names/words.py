"""The words that people write for yes, for no, and for a value that is missing.

How sure a word for "missing" is depends on where it stands: "none" is a gap among numbers, and a
category among words. So there is a pattern for each place. They match lower-case text, in Python
and in Arrow. Stored models read cells by them, so a new word changes what those models predict.
"""

YES = ("yes", "y", "true", "ja", "wahr", "oui", "vrai", "sí", "si")
NO = ("no", "n", "false", "nein", "falsch", "non", "faux")

# What programs write for a gap, and so no class or site is called, even as a folder.
MISSING_NAME = r"|nan|<na>|#?n/a|#nv|\\n|-{2,}|#[a-z/0]+[!?]"
_TYPED = rf"{MISSING_NAME}|\?|na|null"
# In a table's column of labels, sites or groups.
MISSING_CELL = f"{_TYPED}|-"
# In a column that a model reads.
MISSING_FEATURE = rf"^({_TYPED}|\?+|n\.?a\.?|nat)$"
# Also, if that column holds numbers.
MISSING_NUMBER = "^(none|nil|missing|[-.\N{EN DASH}\N{EM DASH}])$"
# Worth a note as the name of a class or a site, though it may be a grade, a region or a sign.
PERHAPS_MISSING = f"{MISSING_FEATURE}|{MISSING_NUMBER}|^(-?inf|undefined)$"
# The commonest of `MISSING_FEATURE`, for a reader that compares text exactly, as ONNX does.
USUAL_MISSING = ("", "?", "na", "n/a", "nan", "null")
