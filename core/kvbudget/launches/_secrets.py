"""Keeping a command's secrets out of what is printed."""

import re
from collections.abc import Mapping, Sequence

SECRET_NAME = r"(?:api|access|secret|private|auth)[-_]?key|token(?![a-z])|secret|passw|credential"
_HIDDEN = "HIDDEN"


def secrets_in(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Find the values of flags, JSON fields and variables that are named like secrets."""
    named = re.compile(SECRET_NAME, re.IGNORECASE)
    found = [value for name, value in variables.items() if named.search(name)]
    for previous, word in zip(["", *words], [*words], strict=False):
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            found += [value] if equals and named.search(name) else []
        elif previous.startswith("-") and "=" not in previous and named.search(previous):
            found.append(word)
        fields = re.findall(r"\"([\w-]{1,64})\"\s*:\s*\"([^\"]*)\"", word)
        found += [value for name, value in fields if named.search(name)]
        found += re.findall(r"://([^/@\s]{1,256})@", word)
    # Counts such as --kv-tokens are no secrets, and a short text would be hidden all over.
    return sorted({each for each in found if len(each) > 3 and not each.isdecimal()}, key=len)[::-1]


def hide(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    return text
