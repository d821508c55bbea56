"""The base class of all groups of settings, and the translation of validation errors."""

from collections.abc import Collection, Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from v2xlab.core.errors import InputError, list_names, suggest_name

Model = TypeVar("Model", bound=BaseModel)

_PLACEHOLDER = "NAME"
_MIN_SCORE = 0.75
_MAX_SUGGESTIONS = 3


class Section(BaseModel):
    """Immutable settings. A field's docstring is its description in TOML and in the docs."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        # Descriptions appear in table cells and error messages, so each becomes a single line.
        for field in cls.model_fields.values():
            field.description = field.description and " ".join(field.description.split())


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested tables as one mapping with dotted keys, each of which starts with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten_table(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def list_fields(model: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Return every setting of `model` by dotted key, in declaration order.

    Each value is a pydantic `FieldInfo`, with `default`, `description` and `is_required()`. In a
    key, `NAME` stands for a name that the user chooses.
    """
    fields: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            fields |= list_fields(field.annotation, f"{prefix}{name}.")
        elif get_origin(field.annotation) is dict:
            fields |= list_fields(get_args(field.annotation)[1], f"{prefix}{name}.{_PLACEHOLDER}.")
        else:
            fields[f"{prefix}{name}"] = field
    return fields


def validate_section(model: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    """Build `model` from values by dotted key.

    Args:
        model: The class of the section.
        values: The settings, with keys relative to the section.
        prefix: The text that precedes those keys in the user's input, such as `train.`.

    Raises:
        InputError: A key is unknown or a value is invalid. The message names the full key.
    """
    fields = _expand_placeholders(list_fields(model), values)
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in fields:
            raise InputError(f"Unknown key '{prefix}{key}'. {suggest_key(key, fields, prefix)}")
        *path, name = key.split(".")
        table = nested
        for part in path:
            table = table.setdefault(part, {})
        table[name] = normalise_value(value)
    try:
        return model.model_validate(nested)
    except ValidationError as error:
        raise InputError(_describe_validation_error(error, fields, prefix)) from None


def _expand_placeholders(fields: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` with `NAME` replaced by each name that the keys of `values` use for it."""
    expanded: dict[str, Any] = {}
    for key, field in fields.items():
        head, placeholder, tail = key.partition(f"{_PLACEHOLDER}.")
        suffixes = (x.removeprefix(head) for x in values if placeholder and x.startswith(head))
        names = {suffix.partition(".")[0] for suffix in suffixes if suffix.count(".") == 1}
        expanded |= {f"{head}{name}.{tail}": field for name in sorted(names)} or {key: field}
    return expanded


def normalise_value(value: Any) -> Any:
    """Convert NumPy values to Python values, lists to tuples, and integral floats to integers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return tuple(map(normalise_value, value)) if isinstance(value, list | tuple) else value


def suggest_key(key: str, known_keys: Collection[str], prefix: str = "") -> str:
    """Return a sentence with the keys most similar to `key`, or else with the valid names."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    if section == "train":
        return "train.* settings apply only where an algorithm is trained."

    def compute_score(known_key: str) -> float:
        # Only the last part is compared, because all keys of a section share their prefix.
        known_section, _, known_name = known_key.rpartition(".")
        score = SequenceMatcher(None, name, known_name).ratio()
        words, known_words = name.split("_"), known_name.split("_")
        if set(words) <= set(known_words) or words[:-1] == known_words[:-1] != []:
            score = 0.8 + 0.2 * score  # The unit suffix is missing or different.
        return score + 0.1 * bool(section and get_close_matches(section, [known_section]))

    scores = {x: compute_score(x) if section or _PLACEHOLDER not in x else 0 for x in known_keys}
    min_score = max(max(scores.values()) - 0.02, _MIN_SCORE)
    if matches := [f"'{prefix}{x}'" for x in known_keys if scores[x] >= min_score]:
        return f"Did you mean {' or '.join(matches[:_MAX_SUGGESTIONS])}?"
    sections = {x.partition(".")[0] for x in known_keys if "." in x}
    if not sections:
        return f"Choose from: {list_names([prefix + x for x in known_keys])}."
    for match in get_close_matches(key.lower().partition(".")[0], sections, n=1, cutoff=0.75):
        names = [x.partition(".")[2] for x in known_keys if x.startswith(f"{match}.")]
        return f"[{match}] has: {list_names(names)}."
    return "'v2xlab scenarios urban' lists every key."


def _describe_validation_error(error: ValidationError, fields: dict[str, Any], prefix: str) -> str:
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    path = ".".join(map(str, first["loc"]))
    key = next(known for known in fields if f"{path}.".startswith(f"{known}."))
    description = fields[key].description or ""  # A plugin's settings may have no docstrings.
    if first["type"] == "missing" and path == key:
        return f"'{prefix}{key}' is missing. {description}".strip()
    indices = "".join(f"[{part}]" for part in first["loc"] if isinstance(part, int))
    setting = f"{prefix}{key}{indices} = {first['input']!r:.60}"
    if first["type"] == "literal_error":
        names = [name for name in get_args(fields[key].annotation) if isinstance(name, str)]
        return f"{setting} is unknown. {suggest_name(str(first['input']), names)}"
    reason = first["msg"].replace("Input", "it").replace("Tuple", "it").replace("tuple", "list")
    return f"{setting}: {reason.replace(' after validation', '')}. {description}".strip()
