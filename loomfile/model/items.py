"""Naming an item by its value: `migrate[src/app.py]` for the instance that is stored as `migrate[3]`.

Records, keys, prompts and JSON keys always hold the index. Values appear only in what people read and type.
"""

import difflib
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from loomfile.model.errors import UsageError
from loomfile.model.names import NamePart
from loomfile.model.secrets import MASK
from loomfile.model.text import ESCAPES

LONGEST_LABEL = 60
LONGEST_STORED = 500  # characters of JSON
NAMING_FIELDS = ("name", "id", "key", "path", "file", "title")

_INDEX = re.compile(r"\[(\d+)\]")
_CODE_OR_INSTANCE = re.compile(r"`[^`]*`|(?<![\w.\]'-])[\w.-]+\[\d+\](?:\.[\w.-]+\[\d+\])*")
_STARTS_WITH_INDEX = re.compile(r"\d+: ")
_PLAIN = re.compile(r"\w[\w./@+-]*")


def stored_value(item: Any) -> Any:
    """Returns what the journal keeps of an item: the item with its secrets hidden or, for a long one, its label."""
    size = len(item) if isinstance(item, str) else len(json.dumps(item, ensure_ascii=False))
    return MASK.within(item) if size <= LONGEST_STORED else _label(_text_of(item))


def _text_of(item: Any) -> str:
    """Returns the text that names an item: a string itself, a map's naming field, or else JSON."""
    if isinstance(item, Mapping):
        fields = (item.get(field) for field in NAMING_FIELDS)
        item = next((one for one in fields if isinstance(one, str | int) and one != ""), item)
    return item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)


def _label(text: str) -> str:
    """Returns the text as one short line that is safe to print. It is masked before it is cut."""
    text = MASK(text)
    if not text.isprintable():
        words = ESCAPES.sub("", text).split()
        text = MASK("".join(letter if letter.isprintable() else "\ufffd" for letter in " ".join(words)))
    text = " ".join(text.split()) or '""'
    half = LONGEST_LABEL // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


class ItemList:
    """The items of one fan-out."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    @cached_property
    def texts(self) -> list[str]:
        return [_text_of(value) for value in self.values]

    @cached_property
    def labels(self) -> list[str]:
        """What stands between each item's brackets. One that could mean another item starts with its index."""
        labels = [_label(text) for text in self.texts]
        counts = Counter(labels)
        numbers_mislead = any(self._as_index(label) not in (None, index) for index, label in enumerate(labels))
        return [
            f"{index}: {label}"
            if counts[label] > 1 or (numbers_mislead and label.isdigit()) or _STARTS_WITH_INDEX.match(label)
            else label
            for index, label in enumerate(labels)
        ]

    def find(self, typed: str) -> list[int]:
        """Returns the items that the text between brackets names: by index, else by label, else by value."""
        if (index := self._as_index(typed)) is not None:
            return [index]
        # The journal holds a secret masked, and a long value only as its label.
        for names, wanted in ((self.labels, typed), (self.texts, MASK(typed)), (self.texts, _label(typed))):
            if found := [index for index, name in enumerate(names) if name in (typed, wanted)]:
                return found
        return []

    def _as_index(self, text: str) -> int | None:
        is_number = text.isascii() and text.isdigit() and len(text) < 10 and text == str(int(text))
        return int(text) if is_number and int(text) < len(self.values) else None


class ItemNames:
    """Translates instances' names, by the items that each fan-out last declared. With none known, the index stays."""

    def __init__(self) -> None:
        self.lists: dict[str, ItemList] = {}  # by the fan-out's name

    def declare(self, fan_out: str, values: Sequence[Any] | None) -> None:
        if values is None:
            self.lists.pop(fan_out, None)
        else:
            self.lists[fan_out] = ItemList(values)

    def shown(self, name: str) -> str:
        """Returns an instance's name for people to read."""
        return self._with_labels(name, only_plain=False) if "[" in name else name

    def shown_in_group(self, name: str) -> str:
        """Returns the last part of that name."""
        group = name.rpartition(".")[0]
        return self.shown(name).removeprefix(f"{self.shown(group)}.") if group else self.shown(name)

    def typed(self, name: str) -> str:
        """Returns an instance's name for a command line. An item that is not one plain word keeps its index."""
        return self._with_labels(name, only_plain=True)

    def argument(self, name: str) -> str:
        """Returns that name quoted for a printed command."""
        return shlex.quote(self.typed(name))

    def as_json(self, name: str) -> dict[str, Any]:
        """Returns the fields `item` and `label` of an item or of a stage inside one, and none for any other."""
        if "[" not in name:
            return {}
        fan_out, _, rest = name.rpartition("[")
        items, index = self.lists.get(fan_out), int(rest.partition("]")[0])
        return {"item": items.values[index], "label": self.shown(name)} if items and index < len(items.values) else {}

    def in_message(self, message: str, about: str | None = None) -> str:
        """Returns a message of loom's about a stage, with the instances in its first line shown by value.

        Later lines may quote a program, whose `args[0]` is no instance. A quoted name stays too: it is part of a
        command to paste, in which a value could be read as code.
        """
        if "[" not in message or not self.lists:
            return message
        group, _, own = (about or "").rpartition(".")

        def show(found: re.Match[str]) -> str:
            if found[0].startswith("`"):
                return found[0]
            if group and about in self.lists and found[0].startswith(f"{own}["):  # it lists its items without its group
                return self.shown_in_group(f"{group}.{found[0]}")
            return self.shown(found[0])

        first, newline, rest = message.partition("\n")
        return _CODE_OR_INSTANCE.sub(show, first) + newline + rest

    def resolve(self, parts: Iterable[NamePart]) -> str:
        """Returns the stored form of a typed name. Raises if a fan-out has no such item, or several."""
        name = ""
        for stage, typed in parts:
            name = f"{name}.{stage}" if name else stage
            if typed is not None and name in self.lists:
                if len(found := self.lists[name].find(typed)) != 1:
                    raise self.not_one_item(name, typed)
                typed = str(found[0])
            name += "" if typed is None else f"[{typed}]"
        return name

    def not_one_item(self, fan_out: str, typed: str) -> UsageError:
        """Returns the error for a text that names no item of the fan-out, or several."""
        items, shown, wanted = self.lists[fan_out], self.shown(fan_out), _label(typed)
        if found := items.find(typed):
            some = ", ".join(f"{shown}[{index}]" for index in found[:10]) + ", ..." * (len(found) > 10)
            return UsageError(f"{len(found)} items of {shown} are `{wanted}`", f"Name one by its index: {some}")
        labels = items.labels
        close = [label for label in labels if label.endswith(f"/{wanted}")] or difflib.get_close_matches(wanted, labels)
        listed = f"Items: {', '.join(labels[:20])}{', ...' * (len(labels) > 20)}" if labels else "Its list is empty."
        return UsageError(
            f"{shown} has no item `{wanted}`", f"Did you mean `{shown}[{close[0]}]`?" if close else listed
        )

    def _with_labels(self, name: str, *, only_plain: bool) -> str:
        def label(found: re.Match[str]) -> str:
            items, index = self.lists.get(name[: found.start()]), int(found[1][:10])
            if items is None or index >= len(items.values):
                return found[0]
            text = items.labels[index]
            is_plain = not only_plain or (_PLAIN.fullmatch(text) and "--" not in text and not text.isdigit())
            return f"[{text}]" if is_plain else found[0]

        return _INDEX.sub(label, name)
