"""What a column can hold, whether its heading names a patient, and the limits on columns."""

import re
from typing import Literal

from fedmeadow.common.names.column_roles import words_of

MOST_COLUMNS = 5_000
MOST_CATEGORIES = 1_000  # of one column

Holds = Literal[
    "numbers",
    "yes-no",
    "categories",
    "nothing",
    "identifiers",
    "patients",
    "bookkeeping",
    "dates",
    "prose",
    "many categories",
]
Remark = Literal[
    "gives the label away",
    "separates the labels",
    "follow-up time",
    "never repeats",
    "leading zeros",
    "spelling counts",
    "one for each patient",
    "sentinel",  # only in the reports that release 0.3 stored
]

# "name" and "number" leave no doubt. A "word" such as subject or phone can also head a question
# with two answers. "Perhaps" is a name or a number of something that may be a patient.
Naming = Literal["name", "number", "word", "perhaps", ""]

_PERSON = (
    "(patient|patienten|paciente|pat|pt|subject|subj|usubj|person|participant|individual|"
    "respondent|member|customer|client|user|student|employee|donor|resident)( ?s)?"
)
_PART_OF_NAME = "(first|last|given|family|full|middle|maiden|fore|sur|nick|christian|legal)"
_NAME_ALONE = (
    "name|names|[fl] ?name|initials|nom|prénom|prenom|nom de famille|nombre|apellidos?|nome|"
    "cognome|sobrenome|naam|voornaam|achternaam|nazwisko|imię|имя|фамилия|фио|姓名|氏名"
)
_NAMES = re.compile(
    rf"^({_NAME_ALONE})$|\b({_PART_OF_NAME}|{_PERSON}|vor|nach|familien) ?(names?|nm|initials)\b"
    rf"|^(name|nom|nombre) (of |du |del )?(the )?({_PERSON}|{_PART_OF_NAME})$"
)
_NUMBERS = re.compile(
    rf"\b{_PERSON} ?(id|uid|uuid|identifier|pseudonym)\b"
    rf"|\b({_PERSON}|nhs|social security|insurance|medical record) ?"
    r"(no|nr|num|number|nummer|code|key|ref)$|\b(mrn|ssn)$|^pseudonym$"
)
_WORDS = re.compile(
    r"^(patient|subject|person|participant|pid|e ?mail|e ?mail address|"
    r"(tele)?phone( number)?|(home |street )?address)$"
)
_PERHAPS = re.compile(r"names?$|^id$|^(record|case|chart) ?(id|no|nr|number)$")


def naming_of(heading: str) -> Naming:
    """Return how surely a column of this heading names a patient, or nothing if it does not."""
    words = " ".join(words_of(heading))
    if _NAMES.search(words):
        return "name"
    if _NUMBERS.search(words):
        return "number"
    if _WORDS.search(words):
        return "word"
    return "perhaps" if _PERHAPS.search(words) else ""


def names_a_person(heading: str) -> bool:
    """Say whether the heading is one that only the data's owner may declare harmless."""
    return naming_of(heading) not in ("", "perhaps")
