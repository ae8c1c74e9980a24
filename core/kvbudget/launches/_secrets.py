"""Keeping a command's secrets out of what is printed."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

SECRET_NAME = r"(?:api|access|secret|private|auth)[-_]?key|token(?![a-z])|secret|passw|credential"
_SECRET_FIELD = (
    rf"(?i){SECRET_NAME}|authoriz|cookie|connection.?str|(?<![a-z])(auth|pass|pwd|sig|key|dsn)$"
)
_HIDDEN = "HIDDEN"


def secrets_in(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Find the values of flags, JSON fields and variables that are named like secrets."""
    named = re.compile(SECRET_NAME, re.IGNORECASE)
    found = [value for name, value in variables.items() if named.search(name)]
    sure: list[str] = []
    # A manifest may hold a flag and its value, or a whole command, in one item.
    parts = [part for word in words for part in word.split()]
    for previous, word in [*pairwise(["", *words]), *pairwise(parts)]:
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            found += [value] if equals and named.search(name) else []
        elif previous.startswith("-") and "=" not in previous and named.search(previous):
            found += [word, word.strip("'\"")]
        fields = re.findall(r"\"([\w-]{1,64})\"\s*:\s*\"([^\"]*)\"", word)
        sure += [value for name, value in fields if re.search(_SECRET_FIELD, name)]
        found += re.findall(r"://([^/@\s]{1,256})@", word)
        found += re.findall(r"://[^?\s]{1,2048}\?([^\s\"']+)", word)
    # Counts such as --kv-tokens are no secrets, and a short text would be hidden all over.
    found = [*sure, *(each for each in found if not each.isdecimal())]
    return sorted({each for each in found if len(each) > 3}, key=len, reverse=True)


def hide(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    return text
