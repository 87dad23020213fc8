"""YAML as Kubernetes' tools read and need it.

Their parser is a port of libyaml, so libyaml does the parsing here. Only what a plain word means differs from
PyYAML: to them `0809` is a number, `y` is true and `2024-01-01` is text.
"""

import base64
import math
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from kmsplugin.daemon import files
from kmsplugin.daemon.errors import ConfigError

MAX_BYTES = 4 << 20
MAX_DEPTH = 50
MAX_VALUES = 200_000  # With every alias written out. Each 32 bytes of text count as one more.

_TAG = "tag:yaml.org,2002:"
_WORDS: dict[str, object] = {
    **dict.fromkeys(("y", "Y", "yes", "Yes", "YES", "on", "On", "ON", "true", "True", "TRUE"), True),
    **dict.fromkeys(("n", "N", "no", "No", "NO", "off", "Off", "OFF", "false", "False", "FALSE"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **dict.fromkeys((sign + word for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")), math.inf),
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(?P<octal>0[0-7]+))")
_SIGNED_BINARY = re.compile("0b[-+][01]+")  # Go's parser takes a sign after the prefix too.
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


class _Refused(Exception):
    def __init__(self, problem: str, event: yaml.Event) -> None:
        super().__init__(f"line {event.start_mark.line + 1} {problem}" if event.start_mark else problem)


def read(path: Path, what: str) -> Any:
    return lenient(files.read_bytes(path, what, ConfigError, MAX_BYTES), path)


def lenient(data: bytes, path: Path) -> Any:
    """For a file that its own tool reads leniently. Nulls are left out, since to Go they are no value."""
    return _without_nulls(load(data, path, strict=False))


def load(data: bytes, path: Path, *, strict: bool) -> Any:
    """The first document, as JSON's types. If `strict`, a repeated field is refused. No error quotes the file."""
    try:
        return _Builder(data, strict).first_document()
    except _Refused as error:
        raise ConfigError(f"{path}: {error}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path} is not UTF-8 at line {line}, or has a control character; save it as UTF-8") from None
    except (yaml.MarkedYAMLError, UnicodeDecodeError) as error:
        mark = getattr(error, "problem_mark", None)
        text = b"".join(data.splitlines()[mark.line : mark.line + 1]) if mark else b""
        tabs = "; indent with spaces, not tabs" if re.match(rb" *\t", text) else ""
        # libyaml's own wording is fixed text, and has nothing of the file in it.
        where = f" at line {mark.line + 1} ({getattr(error, 'problem', '')})" if mark else ""
        raise ConfigError(f"{path} is not valid YAML{where}{tabs}") from None


def dump(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=1 << 20)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value if item is not None] if isinstance(value, list) else value


def _plain(text: str) -> object:
    """What an unquoted word stands for."""
    if text in _WORDS:
        return _WORDS[text]
    digits = text.replace("_", "") if text[0] in "+-0123456789" else text
    if len(digits) > 400:
        return text  # Too large for any of Go's numbers.
    if (found := _INTEGER.fullmatch(digits)) and -(2**63) <= (whole := int(digits, 8 if found["octal"] else 0)) < 2**64:
        return whole
    if _SIGNED_BINARY.fullmatch(digits) and -(2**63) <= (whole := int(digits[2:], 2)) < 2**63:
        return whole
    if _DECIMAL.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() else number
    return text


class _Builder:
    """Builds values from libyaml's events, and counts them, so that a small file cannot grow into a huge one."""

    def __init__(self, data: bytes, strict: bool) -> None:
        self._events: Iterator[yaml.Event] = iter(yaml.CBaseLoader(data).get_event, None)
        self._data = data
        self._strict = strict
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # Each with its size and its height.
        self._values = self._deepest = 0

    def first_document(self) -> Any:
        next(self._events)
        start = next(self._events)
        if not isinstance(start, yaml.DocumentStartEvent):
            return None
        if start.version not in (None, (1, 1)):
            raise _Refused("asks for a YAML version other than 1.1", start)
        value = self._value(next(self._events), 0)
        next(self._events)
        return value

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Refused("has an alias with no anchor before it; quote a value that begins with *", event)
            value, size, height = self._anchors[event.anchor]
            self._count(size, depth + height, event)
            return value
        before, deepest, self._deepest = self._values, self._deepest, depth
        self._count(1 + len(getattr(event, "value", "")) // 32, depth, event)
        self._anchors.pop(event.anchor, None)
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
            if event.style == '"' and "/" in event.value and self._escapes_a_slash(event):
                raise _Refused("has the escape \\/, which Kubernetes does not take; write /", event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._until_end():
            merges = isinstance(event, yaml.ScalarEvent) and event.value == "<<" and event.implicit[0]
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            sources = (value[::-1] if isinstance(value, list) else [value]) if merges else [{str(key): value}]
            if key is None or isinstance(key, list | dict) or not all(isinstance(each, dict) for each in sources):
                raise _Refused("has a key that is not a plain name, or merges what is no mapping", event)
            for source in sources:
                if self._strict and not mapping.keys().isdisjoint(source):
                    raise _Refused("repeats a field", event)
                mapping |= source
        return mapping

    @cached_property
    def _text(self) -> str:
        """The file as the parser's marks count it."""
        return self._data.decode(yaml.reader.Reader(self._data).encoding or "utf-8").removeprefix("\ufeff")

    def _escapes_a_slash(self, event: Any) -> bool:
        spelling = self._text[event.start_mark.index : event.end_mark.index]
        return "\\/" in spelling.replace("\\\\", "")

    def _until_end(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, values: int, depth: int, event: yaml.Event) -> None:
        self._values, self._deepest = self._values + values, max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _Refused(f"is nested more than {MAX_DEPTH} deep", event)
        if self._values > MAX_VALUES:
            raise _Refused(f"takes the file past {MAX_VALUES:,} values, with its aliases written out", event)


def _scalar(event: yaml.ScalarEvent) -> object:
    kind = (event.tag or "").removeprefix(_TAG)
    kinds: dict[str, Any] = {"int": int, "float": int | float, "bool": bool, "null": type(None)}
    if kind == "binary":
        try:
            return base64.b64decode(re.sub("[\r\n]", "", event.value), validate=True).decode(errors="replace")
        except ValueError:
            raise _Refused("has a !!binary value that is not base64", event) from None
    if kind not in kinds and (event.tag or event.style):
        return event.value
    value = _plain(event.value)
    if not isinstance(value, kinds.get(kind, object)) or (isinstance(value, float) and not math.isfinite(value)):
        raise _Refused("has a value that does not suit its tag, or that JSON cannot hold; quote it", event)
    return value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _quoted_if_need_be(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    safe = re.fullmatch(r"[A-Za-z0-9][\w./:+=-]*", text, re.ASCII) and _plain(text) == text
    return dumper.represent_scalar(f"{_TAG}str", text, None if safe else "'" if text.isprintable() else '"')


_Dumper.add_representer(str, _quoted_if_need_be)
