"""The reference pages, generated from docstrings as Markdown.

`conf.py` inserts them into the site. `python docs/reference.py` prints the tables.
"""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.typing import stringify_annotation

import v2xlab
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS

VIEW_TYPES = (v2xlab.PartialView, v2xlab.LocalView, v2xlab.FullView)
RECORD_TYPES = (v2xlab.SlotRecord, v2xlab.PlayedSlot, v2xlab.BroadcastSlot, v2xlab.Allocation)
FIELD_HEADER = ("Field", "Type and shape", "Meaning")

# An object belongs to the section with the longest prefix of its module.
API_SECTIONS = {
    "Commands": ("experiments", "training", "exporting", "reporting", "envs.spectrum_sharing"),
    "Scenarios": ("config",),
    "Policies": ("policies", "core.random"),
    "Environments": ("envs",),
    "Algorithms and networks": ("algorithms", "networks", "envs.features"),
    "Plugins": ("core.registry", "envs.metrics", "envs.rewards", "channel"),
    "Errors and configuration": ("",),
}


def list_exports() -> dict[str, Any]:
    """Return every public name of the package, including those that need an extra."""
    return {name: getattr(v2xlab, name) for name in v2xlab._exports}


def find_package_classes(annotation: Any) -> Iterator[type]:
    """Yield the classes of v2xlab in a type annotation, other than groups of settings."""
    for argument in typing.get_args(annotation):
        yield from find_package_classes(argument)
    is_class = isinstance(annotation, type) and not typing.get_origin(annotation)
    if is_class and annotation.__module__.startswith("v2xlab.") and not is_settings(annotation):
        yield annotation


def is_settings(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def list_public_fields(cls: type) -> dict[str, Any]:
    """Return the type of each field of `cls` itself, unless it is private or has `repr=False`."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    hidden = {field.name for field in fields if not field.repr}
    annotations = inspect.get_annotations(cls)
    return {name: x for name, x in annotations.items() if name[0] != "_" and name not in hidden}


def get_field_docstring(cls: type, name: str) -> str:
    """Return the string literal below a field or the docstring of a property, or else ''."""
    member = vars(cls).get(name)
    if isinstance(member, property):
        return inspect.getdoc(member) or ""
    docstrings = ModuleAnalyzer.for_module(cls.__module__).find_attr_docs()
    return "\n".join(docstrings.get((cls.__qualname__, name), [])).strip()


def add_field_types(classes: Iterable[type]) -> list[type]:
    """Return `classes`, followed by the classes in their public fields."""
    found = list(dict.fromkeys(classes))
    for cls in found:
        for annotation in list_public_fields(cls).values():
            found += [x for x in find_package_classes(annotation) if x not in found]
    return found


def list_array_types() -> list[type]:
    """Return the observations, the slot records and the classes in their fields."""
    return add_field_types(VIEW_TYPES + RECORD_TYPES)


def list_result_types() -> list[type]:
    """Return the classes that exported functions return, and the classes in their fields."""
    functions = filter(inspect.isfunction, list_exports().values())
    annotations = (inspect.signature(function).return_annotation for function in functions)
    returned = (cls for annotation in annotations for cls in find_package_classes(annotation))
    return add_field_types(
        x for x in returned if find_section(x) not in ("Environments", "Policies")
    )


def find_section(item: Any) -> str:
    module = item.__module__.removeprefix("v2xlab.")
    matches = (
        (len(prefix), title)
        for title, prefixes in API_SECTIONS.items()
        for prefix in prefixes
        if module.startswith(prefix)
    )
    return max(matches)[1]


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *cells))


def format_type(annotation: Any) -> str:
    """Return the data type and the axes of a jaxtyping annotation, or else the type's name."""
    for option in (annotation, *typing.get_args(annotation)):
        if hasattr(option, "dim_str"):
            axes = ", ".join(option.dim_str.replace("#", "").split())
            return f"{option.dtype.__name__.lower()} " + (f"`[{axes}]`" if axes else "scalar")
    name = re.sub(r"(\w+\.)+", "", stringify_annotation(annotation))
    name = re.sub(r"^ClassVar\[(.*)\]$", r"\1", name)
    return "`ndarray`" if name.startswith(("ndarray", "NDArray")) else f"`{name}`"


def list_field_rows(cls: type) -> list[tuple[str, str, str]]:
    """Return the name, the type and the docstring of each documented field and property."""
    properties = {
        name: inspect.signature(member.fget).return_annotation
        for name, member in vars(cls).items()
        if isinstance(member, property)
    }
    return [
        (f"`{name}`", format_type(annotation), " ".join(docstring.split()))
        for name, annotation in (inspect.get_annotations(cls) | properties).items()
        if name[0] != "_" and (docstring := get_field_docstring(cls, name))
    ]


def format_autodoc(item: Any, has_constructor: bool) -> str:
    """Return the autodoc directive of a function, or of a class with its fields and methods."""
    export_paths = (f"v2xlab.{name}" for name, x in list_exports().items() if x is item)
    path = next(export_paths, f"{item.__module__}.{item.__name__}")
    if not isinstance(item, type):
        lines = [f".. autofunction:: {path}"]
    elif item is v2xlab.Scenario:
        lines = [f".. autoclass:: {path}()"]
    elif path.endswith("_env"):  # A wrapper is documented like the function that it is named as.
        lines = [f".. autofunction:: {path}"]
    else:
        lines = [
            f".. autoclass:: {path}{'' if has_constructor and not is_settings(item) else '()'}"
        ]
        if methods := list_documented_methods(item):
            lines.append(f"   :members: {', '.join(methods)}")
        if rows := list_field_rows(item):
            lines += ["", "   .. list-table::", "      :header-rows: 1", ""]
            for name, type_name, meaning in (FIELD_HEADER, *rows):
                lines += [f"      * - {name}", f"        - {type_name}", f"        - {meaning}"]
    return "\n".join(("```{eval-rst}", *map(escape_code_suffixes, lines), "```\n"))


def list_documented_methods(cls: type) -> list[str]:
    names = [x for x in vars(cls) if x[0] != "_" or x in ("__call__", "__getitem__")]
    members = {name: getattr(cls, name, None) for name in names}
    return [
        name for name, member in members.items() if inspect.isroutine(member) and member.__doc__
    ]


def escape_code_suffixes(text: str) -> str:
    """Separate a code span from a suffix, as in the plural of a class, which reST requires."""
    return re.sub(r"(`[^`]+`)(\w?)", lambda x: f"{x[1]}\\ {x[2]}" if x[2] else x[0], text)


def render_api() -> str:
    """Return the reference of every export and result type that has no table of fields."""
    array_types = list_array_types()
    results = [cls for cls in list_result_types() if cls not in array_types]
    rng_type = inspect.signature(v2xlab.Policy.__call__).parameters["noise"].annotation
    sections: dict[str, list[Any]] = {title: [] for title in API_SECTIONS}
    for item in (*(x for _, x in sorted(list_exports().items())), rng_type):
        if item not in results and item not in array_types:
            sections[find_section(item)].append(item)
    sections = {"Commands": sections["Commands"], "Result types": results} | sections
    blocks = []
    for title, items in sections.items():
        has_constructor = title not in ("Result types", "Environments", "Policies")
        blocks += [f"## {title}\n", *(format_autodoc(item, has_constructor) for item in items)]
    return "\n".join(blocks)


def render_fields(classes: Iterable[type]) -> str:
    """Return a table of fields for each class, and for the classes in those fields."""
    return "\n".join(
        f"### {cls.__name__}\n\n{inspect.getdoc(cls)}\n\n"
        + format_table(FIELD_HEADER, list_field_rows(cls))
        for cls in add_field_types(classes)
    )


def format_default(field: FieldInfo) -> str:
    return "required" if field.is_required() else f"`{json.dumps(field.default)}`"


def render_scenario_settings() -> str:
    """Return a table of settings for each section of a scenario."""
    groups = [("General", "", v2xlab.Scenario)]
    for name, field in v2xlab.Scenario.model_fields.items():
        if is_settings(field.annotation):
            groups.append((name, f"{name}.", field.annotation))
        elif typing.get_origin(field.annotation) is dict:
            groups.append((name, f"{name}.NAME.", typing.get_args(field.annotation)[1]))
    sections = []
    for title, prefix, model in groups:
        rows = (
            (f"`{prefix}{name}`", format_default(field), field.description)
            for name, field in model.model_fields.items()
            if prefix or name not in [group[0] for group in groups]
        )
        summary = f"{inspect.getdoc(model).splitlines()[0]}\n\n" if prefix and model.__doc__ else ""
        table = format_table(("Setting", "Default", "Meaning"), rows)
        sections.append(f"### {title}\n\n{summary}{table}")
    return "\n".join(sections)


def format_algorithm_defaults(key: str, defaults: dict[str, dict[str, Any]]) -> str:
    """Return the default of `key`, with the names of the algorithms unless all have the same."""
    names_by_value: dict[str, list[str]] = {}
    for name, values in defaults.items():
        if key in values:
            names_by_value.setdefault(f"`{json.dumps(values[key])}`", []).append(name)
    return "<br>".join(
        value if len(names) == len(defaults) else f"{value} for {', '.join(names)}"
        for value, names in names_by_value.items()
    )


def render_training_settings() -> str:
    """Return a table of hyperparameters for each family of algorithms."""
    families: dict[type, dict[str, Any]] = {}
    algorithms = BUILTIN_ALGORITHMS
    used_classes = {algorithm.settings_class for algorithm in algorithms.values()}
    for name, algorithm in algorithms.items():
        base = next(x for x in reversed(algorithm.settings_class.__mro__) if x in used_classes)
        families.setdefault(base, {})[name] = algorithm
    sections = []
    for family in families.values():
        defaults = {name: x.settings_class(**x.defaults).model_dump() for name, x in family.items()}
        fields = {k: v for x in family.values() for k, v in x.settings_class.model_fields.items()}
        rows = (
            (f"`train.{key}`", format_algorithm_defaults(key, defaults), field.description)
            for key, field in fields.items()
        )
        names = list(family)
        title = ", ".join(names) if len(names) < 4 else f"{names[0]} and related algorithms"
        scope = f"These apply to {', '.join(f'`{x}`' for x in names)}.\n\n" * (len(names) >= 4)
        table = format_table(("Setting", "Default", "Meaning"), rows)
        sections.append(f"### {title}\n\n{scope}{table}")
    return "\n".join(sections)


TABLE_RENDERERS = {
    "scenario_settings": render_scenario_settings,
    "training_settings": render_training_settings,
    "observation_fields": lambda: render_fields(VIEW_TYPES),
    "record_fields": lambda: render_fields(RECORD_TYPES),
}

if __name__ == "__main__":
    for renderer in TABLE_RENDERERS.values():
        print(renderer().replace("<br>", "; "))
