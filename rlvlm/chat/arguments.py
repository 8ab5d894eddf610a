"""Gives a call's arguments the types that its tool's JSON schema states.

Qwen3.5's XML writes every value as bare text, so only the schema tells `7` from `"7"`.
"""

import ast
import json
import math
from contextlib import suppress
from functools import partial
from typing import Any

Schema = dict[str, Any]

#: A definition may refer to itself, so values nested deeper than this are taken as written.
_DEEPEST = 8
_KEYWORDS: dict[str, Any] = dict.fromkeys(("anyOf", "oneOf", "prefixItems", "enum"), list)
_KEYWORDS |= {"properties": dict, "type": (str, list)}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def typed_arguments(arguments: dict[str, Any], parameters: Schema, as_text: bool) -> dict[str, Any]:
    """Raises ValueError, in words for the model, if one can't have its type.

    With `as_text`, each value is bare text. Otherwise the call was JSON, whose values have types
    of their own, and only text in the place of another type is read again.
    """
    typed = {}
    for name, value in arguments.items():
        schema = _inlined(_well_formed(parameters).get("properties", {}).get(name), parameters)
        try:
            if as_text and isinstance(value, str):
                typed[name] = _from_text(value, schema)
            else:
                typed[name] = _from_json(value, schema)
        except (ValueError, RecursionError):
            wanted = json.dumps({k: v for k, v in schema.items() if k != "description"})
            raise ValueError(f"the argument {name} is {value!a:.60}, not {wanted:.200}") from None
    return typed


def _inlined(schema: Any, root: Schema, depth: int = 0) -> Schema:
    """With each `$ref` replaced by its definition, as pydantic and MCP servers write them."""
    if not isinstance(schema, dict) or depth > _DEEPEST:  # `true` is a schema that takes anything.
        return {}
    if isinstance(pointer := schema.get("$ref"), str):
        target: Any = root
        for step in pointer.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _inlined(target, root, depth + 1)
    inner = partial(_inlined, root=root, depth=depth + 1)
    schema = _well_formed(schema)
    for key in schema.keys() & {"anyOf", "oneOf", "prefixItems"}:
        schema[key] = [*map(inner, schema[key])]
    if "properties" in schema:
        schema["properties"] = {name: inner(item) for name, item in schema["properties"].items()}
    for key in schema.keys() & {"items", "additionalProperties"}:
        schema[key] = inner(schema[key])
    return schema


def _well_formed(schema: Schema) -> Schema:
    """Without keywords whose value has the wrong kind, such as the null that Go writes for none."""
    return {key: v for key, v in schema.items() if isinstance(v, _KEYWORDS.get(key, object))}


def _from_text(text: str, schema: Schema) -> Any:
    choices = _choices(schema)
    if not _takes_text(choices, text):
        return _conformed(_literal(text), schema)
    if any(text in choice.get("enum", ()) for choice in choices):
        return text
    try:
        literal = _literal(text)
        value = _conformed(literal, schema)
    except ValueError:
        return text
    # Text will do, so it stays text unless the value would be written so: 1.10 isn't 1.1.
    is_exact = text.strip() in (str(value), json.dumps(value))
    is_plain = is_exact or isinstance(literal, bool | list | tuple | dict)
    return value if is_plain and not isinstance(value, str) else text


def _from_json(value: Any, schema: Schema) -> Any:
    choices = _choices(schema)
    if isinstance(value, str):
        return value if _takes_text(choices, value) else _from_text(value, schema)
    fitting = [choice for choice in choices if choice.get("type") == _TYPES.get(type(value))]
    if len(fitting) != 1:
        return value
    if isinstance(value, list):
        return [_from_json(item, _item_schema(fitting[0], i)) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _from_json(item, _item_schema(fitting[0], key)) for key, item in value.items()}
    return value


def _literal(text: str) -> Any:
    """The text as JSON or as Python writes it, since chat templates print values in both ways."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (json.loads, int, ast.literal_eval):  # Only `int` reads 007.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise ValueError(text)


def _conformed(value: Any, schema: Schema) -> Any:
    """The value as one of the schema's types. Raises ValueError if it is none of them."""
    if isinstance(value, tuple):
        value = list(value)
    if type(value) not in _TYPES or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(value)
    kind, choices = _TYPES[type(value)], _choices(schema)
    for choice in choices:
        wanted = choice.get("type", kind)
        if wanted == kind or (wanted, kind) == ("number", "integer"):
            with suppress(ValueError):
                return _with_items(value, choice)
    types = {choice.get("type") for choice in choices}
    if kind == "number" and value.is_integer() and "integer" in types:
        return _conformed(int(value), schema)
    if kind == "integer" and value in (0, 1) and "boolean" in types:
        return bool(value)
    if kind == "string":  # As in ["1", "2"], for a list of numbers.
        return _from_json(value, schema)
    raise ValueError(value)


def _with_items(value: Any, schema: Schema) -> Any:
    if isinstance(value, list):
        if len(value) != len(schema.get("prefixItems", value)):
            raise ValueError(value)
        return [_conformed(item, _item_schema(schema, i)) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _conformed(item, _item_schema(schema, key)) for key, item in value.items()}
    if "enum" in schema and value not in schema["enum"]:
        raise ValueError(value)
    return value


def _item_schema(schema: Schema, key: Any) -> Schema:
    if schema.get("type") == "array":
        fixed = schema.get("prefixItems", [])
        return fixed[key] if key < len(fixed) else schema.get("items", {})
    others = schema.get("additionalProperties")
    return schema.get("properties", {}).get(key, others if isinstance(others, dict) else {})


def _choices(schema: Schema) -> list[Schema]:
    """A union's members, each with one type, or with none if it takes anything."""
    if members := schema.get("anyOf") or schema.get("oneOf"):
        choices = [choice for member in members for choice in _choices(member)]
    elif isinstance(schema.get("type"), list):
        choices = [schema | {"type": str(name), "nullable": False} for name in schema["type"]]
    elif schema.get("type") in _TYPES.values():
        choices = [schema]
    else:
        choices = [{key: value for key, value in schema.items() if key != "type"}]
    if schema.get("nullable"):  # As transformers writes Optional.
        choices.append({"type": "null"})
    return choices


def _takes_text(choices: list[Schema], text: str) -> bool:
    for choice in choices:
        if "enum" in choice and choice.get("type") != "array":  # A docstring's choices for a list.
            fits = text in choice["enum"]
        elif choice.get("type") == "object":
            # transformers calls every class an object, such as a Path, which is given as text.
            is_any_class = not choice.keys() & {"properties", "additionalProperties"}
            fits = is_any_class and not text.lstrip().startswith("{")
        else:
            fits = choice.get("type", "string") == "string"
        if fits:
            return True
    return False
