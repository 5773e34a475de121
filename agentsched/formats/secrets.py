"""Finds the secrets in the environment, and hides them in text that we write or print."""

import functools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "[hidden]"

_DISTINCT = 12
"""A shorter secret is hidden only where it stands alone, since it may be a part of an ordinary word."""
_ALONE = r"(?:(?<![A-Za-z0-9])(?<!\d\.)|(?<=\\[nrt])|(?<=%[0-9A-F][0-9A-F]))(?:{})(?![A-Za-z0-9])"
_SHORTEST = 6
_PLACEHOLDER = re.compile(r"unused|ollama|hidden|disabled|placeholder|not?[-_ ]?(needed|required|key)", re.I)

_SECRET_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|(API|SECRET|ACCESS|PRIVATE)_?KEY|(API|AUTH|ACCESS)_?TOKEN|_PASS|_PWD)$"
)
_MAYBE_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|COOKIE|WEBHOOK|(?<![A-Z])(AUTH|AUTHORIZATION|PAT))S?(?![A-Z])"
)
_SETTING_NAME = re.compile(
    r"(?<!WEBHOOK)_(FILE|PATH|DIR|URL|URI|ENDPOINT|HOST|DOMAIN|SOCK|NAME|USER|MODE|MODEL|TYPE|METHOD|ENV|REGION)$"
)
_SETTING_VALUE = re.compile(r"[\d.,_-]{,15}|[A-Za-z][a-z_ -]{,14}|[A-Z_]{,15}|<.*>|.{,7}")
_PASSWORD_INSIDE = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@"  # scheme://user:PASSWORD@host
    r"|://([^\s/:@]{16,}):?@"  # scheme://TOKEN@host
    r"|(?:password|pwd|secret|token|api[-_]?key|accountkey|[?&]key|[?&]sig)=([^\s&;,]+)",
    re.IGNORECASE,
)

_key_variables: set[str] = set()


class Secrets:
    """Values to hide, in each spelling that JSON, a URL or `repr` gives them."""

    def __init__(self, values: Iterable[str]) -> None:
        spellings = {spelling for value in values if value for spelling in _spellings(value) if spelling}
        ordered = sorted(spellings, key=len, reverse=True)
        self.long = [secret for secret in ordered if len(secret) >= _DISTINCT]
        self._short = ordered[len(self.long) :]
        self._alone = re.compile(_ALONE.format("|".join(map(re.escape, self._short))))

    def hide_long(self, text: str) -> str:
        for secret in self.long:
            if secret in text:
                text = text.replace(secret, HIDDEN)
        return text

    def hide(self, text: str) -> str:
        text = self.hide_long(text)
        return self._alone.sub(HIDDEN, text) if any(secret in text for secret in self._short) else text


def in_environment() -> Secrets:
    """The secrets that the environment holds now. Reading it takes a while, so a loop should ask once."""
    return _secrets_of(tuple(os.environ.items()), frozenset(_key_variables))


def hide(text: str) -> str:
    """Hide the secrets in text. Call this before shortening the text, or part of a secret could remain."""
    return in_environment().hide(text)


def note_keys(keys: Collection[str]) -> None:
    """A variable that holds a server's key is secret from now on, whatever its name."""
    _key_variables.update(name for name, value in os.environ.items() if value.strip() in keys)


def could_be(stored: str, text: str) -> bool:
    """Whether hiding secrets in `text` can give `stored`. The environment may have changed since."""
    first, *pieces = stored.split(HIDDEN)
    if not pieces:
        return stored == text
    at = len(first)
    for piece in pieces[:-1]:
        if (found := text.find(piece, at + 1)) < 0:
            return False
        at = found + len(piece)
    return text.startswith(first) and text[at + 1 :].endswith(pieces[-1])


@functools.lru_cache(maxsize=1)
def _secrets_of(variables: tuple[tuple[str, str], ...], key_variables: frozenset[str]) -> Secrets:
    found = (each for name, value in variables for each in _parts(name, value.strip(), name in key_variables))
    return Secrets(each for each in found if len(each) >= _SHORTEST and not _PLACEHOLDER.fullmatch(each))


def _parts(name: str, value: str, is_key: bool) -> Iterator[str]:
    """The secrets in one variable."""
    yield from ("".join(groups) for groups in _PASSWORD_INSIDE.findall(value))
    name = name.upper()
    if is_key or _SECRET_NAME.search(name) or _looks_secret(name, value):
        yield value
        # A list of keys, the lines of a private key, or "Bearer TOKEN".
        yield from (part for part in re.split(r"[\s,;]+", value) if len(part) >= 16)


def _looks_secret(name: str, value: str) -> bool:
    """Whether a variable looks like a secret. MAX_TOKENS=4096, SORT_KEY=created_at and file paths do not."""
    if not _MAYBE_SECRET_NAME.search(name) or _SETTING_NAME.search(name):
        return False
    return not (_SETTING_VALUE.fullmatch(value) or (os.path.isabs(value) and os.path.exists(value)))


def _spellings(secret: str) -> set[str]:
    spellings = {secret, unquote(secret), " ".join(secret.split())}
    for _ in range(2):  # An error may hold the repr of a JSON body.
        spellings |= {escaped for text in spellings for escaped in _escaped(text)}
    return spellings


def _escaped(text: str) -> set[str]:
    data = text.encode(errors="backslashreplace")
    in_json = json.dumps(text)[1:-1]
    return {
        in_json,
        in_json.replace("/", r"\/"),
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(text + '"')[1:-2],  # Beside a double quote, repr escapes a single one.
        repr(data)[2:-1],
        quote(data),
        quote(data, safe=""),
        quote_plus(data),
    }
