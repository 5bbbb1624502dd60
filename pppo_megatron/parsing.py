"""YAML, `key=value` overrides and Python values become typed settings, or a message that names what is wrong."""

import difflib
import os
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pppo_megatron.errors import InputError
from pppo_megatron.section import Section

MAX_KIB = 256
MAX_KEY_CHARACTERS = 200
MAX_COMPLAINTS = 10

type SectionClasses = Mapping[str, type[Section]]


def load_settings[S: Section](
    kind: type[S],
    overrides: Sequence[str] = (),
    values: Mapping[str, Any] | None = None,
    sections: SectionClasses | None = None,
) -> S:
    """Build and check the settings of class `kind`.

    Args:
        kind: The outermost section.
        overrides: `key=value` texts from the command line, applied in turn after `values`.
        values: Python values under dotted keys, in nested mappings, or both. A path counts as its text.
        sections: The subclass to use for a section, by its dotted name, as in `{"algorithm": GRPOSettings}`.

    Raises:
        InputError: A key is unknown or a value is wrong. The message names it.
    """
    sections = sections or {}
    known = dict(fields(kind, sections=sections))
    pairs = [(key, _paths_as_text(value)) for key, value in flatten(values or {})]
    pairs += [_parse_override(override, known) for override in overrides]

    chosen = {}
    for key, value in pairs:
        is_empty_section = value is None and _keys_below(key, known)
        if key in known:
            chosen[key] = value
        elif not is_empty_section:
            raise InputError(_why_not_a_setting(key, value, known))
    return _validate(kind, _nest(kind, chosen, "", sections), "")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values inside nested mappings, each under its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def fields(
    kind: type[BaseModel], prefix: str = "", sections: SectionClasses | None = None
) -> Iterator[tuple[str, Any]]:
    """Every setting's dotted name, with its declaration. `sections` is as for `load_settings`."""
    for name, field in kind.model_fields.items():
        section = _section_class(prefix + name, field, sections or {})
        if section:
            yield from fields(section, f"{prefix}{name}.", sections)
        else:
            yield prefix + name, field


def read_yaml(path: Path) -> dict[str, Any]:
    """A file of settings. Its values stay text, for the settings' own types to read."""
    if path.stat().st_size > MAX_KIB * 1024:
        raise InputError(f"{path} is over the limit of {MAX_KIB} KiB for a file of settings")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines")
    for key, _ in flatten(values):
        if len(key) > MAX_KEY_CHARACTERS:
            raise InputError(f"{path} has a key of over {MAX_KEY_CHARACTERS} characters: {key:.60}...")
    return values


def _section_class(key: str, field: FieldInfo, sections: SectionClasses) -> type[Section] | None:
    declared = sections.get(key, field.annotation)
    if isinstance(declared, type) and issubclass(declared, Section):
        return declared
    return None


def _nest(kind: type[Section], chosen: dict[str, Any], prefix: str, sections: SectionClasses) -> dict:
    """The chosen values as nested mappings. A section of a given subclass is built here, for pydantic to keep."""
    nested: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        key = prefix + name
        section = _section_class(key, field, sections)
        if section:
            nested[name] = _nest(section, chosen, f"{key}.", sections)
            if key in sections:
                nested[name] = _validate(section, nested[name], f"{key}.")
        elif key in chosen:
            nested[name] = chosen[key]
    return nested


def _validate[S: Section](kind: type[S], nested: dict[str, Any], prefix: str) -> S:
    try:
        return kind.model_validate(nested)
    except ValidationError as error:
        complaints = [_complaint(problem, prefix) for problem in error.errors()[:MAX_COMPLAINTS]]
        raise InputError("; ".join(complaints)) from None


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_paths_as_text(item) for item in value]
    return value


def _parse_override(override: str, known: dict[str, FieldInfo]) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not of the form key=value")
    takes_only_text = key in known and known[key].annotation in (str, str | None)
    if text == "null" or (text.startswith("[") and not takes_only_text):
        return key, _parse_yaml(text, key)
    return key, text


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text, as YAML's own guesses turn `010` into 8. Refuses repeated keys and huge aliases."""

    aliased_characters = 0

    def construct_scalar(self, node: Any) -> Any:
        if node.style is None and node.value in ("null", "~", ""):
            return None
        return super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.MarkedYAMLError(problem=f"{key:.80} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self.aliased_characters += len(node.value)
            if not isinstance(node, yaml.ScalarNode) or self.aliased_characters > MAX_KIB * 1024:
                problem = f"an alias may stand only for a single value, and all of them for {MAX_KIB} KiB"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def _keys_below(section: str, known: dict[str, FieldInfo]) -> list[str]:
    return [key for key in known if key.startswith(f"{section}.")]


def _why_not_a_setting(key: str, value: Any, known: dict[str, FieldInfo]) -> str:
    below = _keys_below(key, known)
    if below:
        hint = " (it holds a no-break space)" if "\xa0" in str(value) else ""
        return f"{key} is a section, not the value {value!r:.80}{hint}; did you mean {' or '.join(below)}?"

    parent, _, name = key.rpartition(".")
    if parent in known:
        return f"unknown setting {key!r}: {parent} takes one value. In YAML, quote a text that starts with a brace"
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    misspelt = difflib.get_close_matches(key, known, n=1, cutoff=0.85)
    close = misspelt or same_name or difflib.get_close_matches(key, known, n=1)
    if close:
        return f"unknown setting {key!r}; did you mean {' or '.join(close)}?"
    return f"unknown setting {key!r}"


def _complaint(error: Any, prefix: str) -> str:
    """One of pydantic's errors, in the terms of a recipe."""
    key = (prefix + ".".join(map(str, error["loc"]))).removesuffix(".")
    message = error["msg"].removeprefix("Value error, ")
    value = error["input"]
    if error["type"] == "missing":
        return f"{key} must be set"
    if value is None:
        return f'{key} has no value; give it one, write "" for empty text, or leave it out'
    if isinstance(value, dict):  # the fault is in a section as a whole
        return f"{key}: {message}" if key else message
    shown = value[:200] if isinstance(value, str) else reprlib.repr(value)
    return f"{key}={shown}: {message}"
