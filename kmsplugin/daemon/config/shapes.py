"""Checks a parsed file against its types, and words each mistake for the person who wrote it. No value is repeated."""

import difflib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from kmsplugin.daemon.errors import quoted

T = TypeVar("T")


class WrongShape(ValueError):
    """Its text names the place and the mistake."""

    def __init__(self, message: str, place: str = "", unknown: str = "") -> None:
        super().__init__(message)
        self.place, self.unknown = place, unknown


def convert(
    document: object, shape: type[T], *, noun: str = "field", decode: Callable[[type, Any], Any] | None = None
) -> T:
    try:
        return msgspec.convert(document, shape, dec_hook=decode)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
        raise _explain(problem, place.strip("`."), inspect.type_info(shape), noun) from None


def _explain(problem: str, place: str, root: inspect.Type, noun: str) -> WrongShape:
    here = _types_at(root, place)
    if found := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        name = found[1]
        if not re.fullmatch(r"[A-Za-z][\w -]{0,23}", name):
            # A missing space after a colon makes one name of a field and its value, which may be a secret.
            return WrongShape(f"{place or 'the file'} has an unknown {noun}; is there a space after each colon?")
        known = {field.encode_name for each in here if isinstance(each, inspect.StructType) for field in each.fields}
        close = [f"{name}_file"] if f"{name}_file" in known else difflib.get_close_matches(name, known - {name}, 1)
        hint = f"; did you mean {close[0]}?" if close else ""
        return WrongShape(f"unknown {noun} {quoted(_joined(place, name))}{hint}", place, name)
    if found := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return WrongShape(f"{_joined(place, found[1])} is required", place)
    if problem.startswith("Invalid") and (choices := _choices(root, place)):
        return WrongShape(f"{place}: expected {_one_of(choices)}", place)
    problem = problem.replace(" | null", "").replace("`", "").replace("object", "a table")
    if noun == "field" and re.match("Expected str, got (int|float|bool)", problem):
        problem += "; put it in quotes"
    return WrongShape(f"{place or 'the file'}: {problem[0].lower()}{problem[1:]}", place)


def _joined(place: str, name: str) -> str:
    return f"{place}.{name}" if place else name


def _choices(root: inspect.Type, place: str) -> list[str]:
    """The values of a Literal, or the tags of the tables that a field chooses between."""
    parent, _, name = place.rpartition(".")
    tags = [t.tag for t in _types_at(root, parent) if isinstance(t, inspect.StructType) and t.tag_field == name]
    values = [value for t in _types_at(root, place) if isinstance(t, inspect.LiteralType) for value in t.values]
    return list(map(str, tags or values))


def _types_at(root: inspect.Type, place: str) -> list[inspect.Type]:
    """Every type that the value at a place such as `backend[0].auth` may have."""
    types = _alternatives([root])
    for part in re.findall(r"\[[^\]]*\]|[^.\[]+", place):
        fields = (field for each in types if isinstance(each, inspect.StructType) for field in each.fields)
        inner = [field.type for field in fields if field.encode_name == part]
        types = _alternatives(inner + [each.item_type for each in types if isinstance(each, inspect.CollectionType)])
    return types


def _alternatives(types: list[inspect.Type]) -> list[inspect.Type]:
    return [one for each in types for one in (each.types if isinstance(each, inspect.UnionType) else (each,))]


def _one_of(choices: list[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
