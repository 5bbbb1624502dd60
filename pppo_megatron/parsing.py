"""YAML and `key=value` overrides become typed settings, or a message that names what is wrong."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from pppo_megatron.errors import InputError
from pppo_megatron.section import Section

MAX_KIB = 256


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the settings' types to read. YAML's own guesses turn `010` into 8."""

    def construct_scalar(self, node: Any) -> Any:
        return (
            None if node.style is None and node.value in ("null", "~", "") else super().construct_scalar(node)
        )

    def compose_node(self, parent: Any, index: Any) -> Any:
        """A few aliases of lists of aliases would stand for billions of values."""
        alias = self.check_event(yaml.AliasEvent) and self.peek_event()
        node = super().compose_node(parent, index)
        if alias and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(
                problem="an alias may stand only for a single value", problem_mark=alias.start_mark
            )
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if twice := [
            key for key, count in Counter(str(key.value) for key, _ in node.value).items() if count > 1
        ]:
            raise yaml.MarkedYAMLError(problem=f"{twice[0]} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


def load_settings[S: Section](
    kind: type[S], overrides: Sequence[str], values: dict[str, Any] | None = None
) -> S:
    """`values`, whose keys may be dotted, with each `key=value` of `overrides` set in turn."""
    pairs = list(flatten(values or {}))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not of the form key=value")
        pairs.append((key, _parse_yaml(text, key) if text.startswith("[") or text == "null" else text))
    known, nested = dict(fields(kind)), _empty_sections(kind)
    for key, value in pairs:
        if key not in known:
            if not (below := [name for name in known if name.startswith(f"{key}.")]):
                raise InputError(f"unknown setting {key!r}{_suggestion(key, list(known))}")
            if value is None:
                continue  # a section with nothing under it
            hint = " (it holds a no-break space)" * ("\xa0" in str(value))
            raise InputError(
                f"{key} is a section, not the value {value!r:.80}{hint}; did you mean {' or '.join(below)}?"
            )
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section[part]
        section[name] = value
    try:
        return kind.model_validate(nested)
    except ValidationError as error:
        raise InputError("; ".join(map(_complaint, error.errors()))) from None


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
        )


def fields(kind: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting's dotted name, with its declaration."""
    for name, field in kind.model_fields.items():
        section = _sections(kind).get(name)
        yield from fields(section, f"{prefix}{name}.") if section else [(prefix + name, field)]


def _sections(kind: type[BaseModel]) -> dict[str, type[Section]]:
    types = {name: field.annotation for name, field in kind.model_fields.items()}
    return {name: t for name, t in types.items() if isinstance(t, type) and issubclass(t, Section)}


def _empty_sections(kind: type[BaseModel]) -> dict[str, Any]:
    return {name: _empty_sections(section) for name, section in _sections(kind).items()}


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_KIB * 1024:
        raise InputError(f"{path} is over the limit of {MAX_KIB} KiB for a file of settings")
    if not isinstance(values := _parse_yaml(path.read_bytes(), str(path)), dict):
        raise InputError(f"{path} must hold settings as `key: value` lines")
    return values


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def _suggestion(key: str, known: list[str]) -> str:
    same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = (
        difflib.get_close_matches(key, known, 1, 0.85)
        or same_ending
        or difflib.get_close_matches(key, known, 1)
    )
    return f"; did you mean {' or '.join(close)}?" if close else ""


def _complaint(error: Any) -> str:
    key, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"{key} must be set"
    if error["input"] is None:
        return f'{key} has no value; give it one, write "" for empty text, or leave it out'
    if isinstance(error["input"], dict):
        return f"{key}: {message}" if key else message
    return f"{key}={error['input']}: {message}"
