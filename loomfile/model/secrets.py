"""Which values are secrets, and hiding them.

A mask holds fingerprints rather than values, so that it can be kept on disk: `loom logs` then hides a
secret in a shell that does not have it.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from loomfile.model.digest import decode, encode

SECRET_NAME = re.compile(
    r"TOKEN(?!I[SZ])|SECRET(?!AR)|PASS(WORD|WD|PHRASE)|CREDENTIAL|(^|_)((API)?KEY|PASS)(_|$)", re.IGNORECASE
)
LOCATION_NAME = re.compile(r"_(FILE|PATH|DIR)$|CREDENTIALS$", re.IGNORECASE)
# A key may also name a thing, and then it says what the work is.
IDENTIFIER_NAME = re.compile(
    r"(^|_)(ISSUE|TICKET|STORY|TASK|BUG|EPIC|PROJECT|CACHE|SORT|PARTITION|OBJECT|FEATURE|FLAG|TRANSLATION)_KEY$",
    re.IGNORECASE,
)
ISSUE_ID = re.compile(r"[A-Z][A-Z0-9]{1,15}-\d{1,7}")
WORDS = re.compile(r"[a-z]{2,15}([_./]([a-z]{1,15}|\d{1,4}))+")  # retry_limit, reports/jan.csv
CREDENTIAL_WORD = re.compile(
    r"api|access|auth|priv|sign|crypt|deploy|licen|master|session|ssh|key|secret|token|pass|pw|live|test|\b[a-z]k_",
    re.IGNORECASE,
)
RANDOM_RUN = re.compile(r"[A-Za-z0-9+=]{20}")
URL_LOGIN = re.compile(r"://([^\s/:@]*):([^\s/@]+)@")
SECRET_LENGTH = 8
PIECE = 16  # long secrets are also known piece by piece, since another program may cut one in the middle
HIDDEN = b"***"


def secrets_in(env: Mapping[str, str], named: Collection[str] = ()) -> dict[str, str]:
    """Returns each secret among the variables, with its name. This is the one rule for masks and for keys."""
    return {secret: name for name, value in env.items() if (secret := _secret_part(name, value, named))}


def without_secrets(env: Mapping[str, str], named: Collection[str] = ()) -> dict[str, str | None]:
    """Returns the variables with None for each secret, and with the password taken out of each URL."""
    public: dict[str, str | None] = {}
    for name, value in env.items():
        secret = _secret_part(name, value, named)
        public[name] = (value.replace(secret, "") or None) if secret else value
    return public


def _secret_part(name: str, value: str, named: Collection[str]) -> str:
    """Returns the part of a variable's value that is secret: all of it, a URL's password, or nothing."""
    if name in named:
        return value
    if len(value) < SECRET_LENGTH:
        return ""
    if SECRET_NAME.search(name) and not _is_location(name, value) and not _is_identifier(name, value):
        return value
    login = URL_LOGIN.search(value)
    is_real = login and len(login[2]) >= SECRET_LENGTH and login[2] not in (login[1], "password")
    return login[2] if login and is_real else ""


def _is_location(name: str, value: str) -> bool:
    return value.startswith(("/", "~/", "./")) and bool(LOCATION_NAME.search(name))


def _is_identifier(name: str, value: str) -> bool:
    if SECRET_NAME.search(name.upper().removesuffix("KEY")):
        return False
    if WORDS.fullmatch(value) and not CREDENTIAL_WORD.search(f"{name.upper().removesuffix('KEY')} {value}"):
        return True
    return bool(ISSUE_ID.fullmatch(value) or (IDENTIFIER_NAME.search(name) and not RANDOM_RUN.search(value)))


class Fingerprint(NamedTuple):
    """Enough to recognise a secret in a text, without holding the secret."""

    start: str  # a few bytes to search for, in hex
    length: int
    digest: str

    @classmethod
    def of(cls, secret: bytes) -> "Fingerprint":
        return cls(secret[: max(1, min(4, len(secret) // 4))].hex(), len(secret), _hash(secret))


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _forms(secret: str) -> Iterator[bytes]:
    """Yields the ways in which a secret may be written: as it is, by line, escaped, quoted, and in pieces."""
    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= SECRET_LENGTH]
    for text in {secret.strip() or secret, *lines}:
        in_json = {json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
        twice = (json.dumps(once, ensure_ascii=False)[1:-1] for once in in_json)  # an event that quotes JSON
        quoted = (text.replace("'", mark) for mark in ("''", "'\"'\"'", "'\\''"))  # by YAML, loom and bash
        for form in map(encode, {text, *in_json, *twice, *quoted, quote(encode(text), safe="")}):
            yield form
            if len(form) > PIECE:
                pieces = [*(form[at : at + PIECE] for at in range(0, len(form) - PIECE, PIECE)), form[-PIECE:]]
                yield from (piece for piece in pieces if b"://" not in piece and len(set(piece)) > 5)


class Mask:
    """Replaces known secrets by `***`. Call it with a text."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.fingerprints = {Fingerprint.of(form) for secret in secrets for form in _forms(secret)}

    def add(self, fingerprints: Collection[Fingerprint]) -> None:
        if not self.fingerprints.issuperset(fingerprints):
            self.fingerprints.update(fingerprints)
            vars(self).pop("_by_start", None)
            vars(self).pop("_reach", None)

    def within(self, data: Any) -> Any:
        """Returns JSON data with its secrets hidden.

        Short names and numbers are left alone, so that a short secret cannot spoil the data's shape.
        """
        if not self.fingerprints:
            return data
        if isinstance(data, Mapping):
            return {self(n) if len(str(n)) >= SECRET_LENGTH else n: self.within(value) for n, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.within(value) for value in data]
        if type(data) is int and data > 999 and self(str(data)) == HIDDEN.decode():
            return HIDDEN.decode()
        return self(data) if isinstance(data, str) else data

    @cached_property
    def _by_start(self) -> dict[bytes, dict[int, set[str]]]:
        table: dict[bytes, dict[int, set[str]]] = {}
        for start, length, digest in self.fingerprints:
            table.setdefault(bytes.fromhex(start), {}).setdefault(length, set()).add(digest)
        return table

    @cached_property
    def _reach(self) -> int:
        return max((length for lengths in self._by_start.values() for length in lengths), default=0)

    def _matches(self, data: bytes) -> list[tuple[int, int]]:
        found = []
        for start, lengths in self._by_start.items():
            at = data.find(start)
            while at >= 0:
                found += [(at, at + n) for n, digests in lengths.items() if _hash(data[at : at + n]) in digests]
                at = data.find(start, at + 1)
        return found

    def clean_cut(self, read: Callable[[int, int], bytes], at: int, *, forward: bool) -> int:
        """Returns the nearest offset in one direction that is inside no secret. `read` takes a size and an offset."""
        while reach := self._reach:
            start = max(0, at - reach)
            across = [span for span in self._matches(read(2 * reach, start)) if span[0] < at - start < span[1]]
            if not across:
                break
            at = start + (max(end for _, end in across) if forward else min(begin for begin, _ in across))
        return at

    def spans(self, data: bytes) -> list[tuple[int, int]]:
        """Returns the start and end of each secret, in order, with those that touch made one."""
        joined: list[tuple[int, int]] = []
        for begin, end in sorted(self._matches(data)):
            if joined and begin <= joined[-1][1]:
                joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
            else:
                joined.append((begin, end))
        return joined

    def __call__(self, text: str) -> str:
        if not self.fingerprints:
            return text
        try:
            data = encode(text)
        except UnicodeEncodeError:  # JSON from an agent can hold half a surrogate pair
            data = text.encode(errors="replace")
        return decode(_hidden(data, spans)) if (spans := self.spans(data)) else text

    def finds(self, chunks: Iterable[bytes]) -> bool:
        """Whether the stream holds a secret."""
        return any(spans for _, spans in self._parts(chunks))

    def stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the stream with its secrets hidden."""
        return (_hidden(data, spans) for data, spans in self._parts(chunks))

    def _parts(self, chunks: Iterable[bytes]) -> Iterator[tuple[bytes, list[tuple[int, int]]]]:
        """Yields each chunk with its secrets' spans. It holds back each chunk's end, where a secret may have begun."""
        reach, held = self._reach, b""
        for chunk in chunks:
            data = held + chunk
            spans, safe = self.spans(data), max(0, len(data) - reach)
            safe = min([safe, *(begin for begin, end in spans if begin < safe < end)])
            yield data[:safe], [span for span in spans if span[0] < safe]
            held = data[safe:]
        yield held, self.spans(held)


MASK = Mask(secrets_in(os.environ))  # `state.masks` adds those of a pipeline and its past runs


def _hidden(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    edges = [0, *(edge for span in spans for edge in span), len(data)]
    return HIDDEN.join(data[begin:end] for begin, end in zip(edges[::2], edges[1::2], strict=True))
