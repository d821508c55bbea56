"""The configuration of a study, read from its TOML file. The manual gives the format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from v2xlab.config.loading import DEFAULT_SCENARIO, MAX_FILE_BYTES
from v2xlab.config.section import Section, flatten_table
from v2xlab.core.errors import InputError, suggest_name
from v2xlab.core.files import parse_toml, read_text
from v2xlab.core.random import MAX_SEED
from v2xlab.experiments.evaluate import MAX_DROPS

MAX_SEEDS = 100
BUILTIN_STUDIES = {
    entry.name.removesuffix(".toml"): entry
    for entry in sorted((files(__package__) / "papers" / "studies").iterdir(), key=str)
}
_DOTTED_TABLES = ("set", "test", "axes", "test_axes", "labels")
_NAMED_TABLES = ("variants", "experiments")
_DEFAULT_EXPERIMENT = "sweep"

Model = TypeVar("Model", bound=Section)
StudySource = str | Path | Mapping[str, Any]


def _require_distinct(values: list) -> list:
    if len({x if isinstance(x, int | float) else repr(x) for x in values}) < len(values):
        raise ValueError("an entry is listed twice")
    return values


def _to_list(values: Any) -> Any:
    """An axis written in Python may be a range, a tuple or an array."""
    if isinstance(values, range | tuple):
        return list(values)
    return values.tolist() if hasattr(values, "tolist") else values


def _expand_seed_count(seeds: Any) -> Any:
    if type(seeds) is int and not 1 <= seeds <= MAX_SEEDS:
        raise ValueError(f"it should be from 1 to {MAX_SEEDS}, or a list")
    return list(range(seeds)) if type(seeds) is int else seeds


_Distinct = AfterValidator(_require_distinct)
_Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
_Axis = Annotated[list[Any], BeforeValidator(_to_list), Field(min_length=1), _Distinct]
_Names = Annotated[list[str], _Distinct]


class Variant(Section):
    """A scheme with a name and settings of its own. It has either `policy` or `policies`."""

    policy: str = ""
    """A built-in policy, an algorithm, a run directory or `FILE.py:name`."""
    policies: _Names = Field(default_factory=list)
    """One run directory or `FILE.py:name` for each of the study's training seeds."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Settings that only this scheme has."""


class Experiment(Section):
    """One figure of a study: its schemes, its axes and its metrics."""

    title: str = ""
    """The heading in the report."""
    note: str = ""
    """The text under that heading."""
    scenario: str = DEFAULT_SCENARIO
    """A preset or a TOML file."""
    schemes: _Names = Field(min_length=1)
    """The policies, algorithms and variants to compare, as in ["sps", "random"]."""
    drops: int = Field(1000, ge=40, le=MAX_DROPS)
    """Test drops in each evaluation job."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Settings for training and testing."""
    test: dict[str, Any] = Field(default_factory=dict)
    """Settings for testing only."""
    axes: dict[str, _Axis] = Field(default_factory=dict)
    """Settings with a list of values each. Algorithms are retrained at every point."""
    test_axes: dict[str, _Axis] = Field(default_factory=dict)
    """Settings with a list of values each. The same weights are tested at every point."""
    x: str = ""
    """The setting on the figure's horizontal axis."""
    metrics: _Names = Field(default_factory=list, max_length=8)
    """The metrics to plot. Naming a registered metric plugin here enables it."""
    learning_curves: bool = False
    """Whether to plot the training reward too."""

    @property
    def all_axes(self) -> dict[str, list[Any]]:
        """`axes` and `test_axes` together, with the horizontal axis first."""
        axes = self.axes | self.test_axes
        return {key: axes[key] for key in sorted(axes, key=lambda key: key != self.x)}


class Heading(Section):
    """The keys that apply to a whole study."""

    title: str = ""
    """The title of the report."""
    note: str = ""
    """The introduction of the report."""
    reduced: bool = False
    """Whether every figure and table is labelled as coming from a reduced budget."""
    seeds: Annotated[list[_Seed], BeforeValidator(_expand_seed_count), _Distinct] = Field(
        [0], min_length=1, max_length=MAX_SEEDS
    )
    """A number of training seeds, or a list of them."""
    test_seed: _Seed = 0
    """The seed of the test drops."""
    labels: dict[str, Annotated[str, Field(min_length=1, max_length=100)]] = Field({})
    """The display label of an axis (with its unit), a scheme or a metric, by its key or name."""


@dataclass(frozen=True)
class Study:
    """A validated study, with its `base` merged in."""

    heading: Heading
    """The keys that apply to all experiments."""
    variants: dict[str, Variant]
    """The variants, by name."""
    experiments: dict[str, Experiment]
    """The experiments, by name."""
    directory: Path
    """The directory that relative paths start from."""

    @property
    def labels(self) -> dict[str, str]:
        """Display labels, by axis key, scheme name or metric name."""
        return self.heading.labels

    def get_variant(self, scheme: str) -> Variant:
        """Return the variant named `scheme`, or else one whose policy is `scheme`."""
        return self.variants.get(scheme) or Variant(policy=scheme)

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `study.json` holds."""
        return self.heading.model_dump() | {
            key: {name: section.model_dump() for name, section in getattr(self, key).items()}
            for key in _NAMED_TABLES
        }


def load_study(source: StudySource) -> Study:
    """Read and validate a study.

    Args:
        source: A TOML file, or the same tables as a mapping.
    """
    if isinstance(source, Mapping):
        return _build_study(_merge_base(source), "Study", Path())
    path = Path(source)
    table = parse_toml(read_text(path, MAX_FILE_BYTES), str(path))
    return _build_study(_merge_base(table), path.stem, path.parent)


def _merge_base(table: Mapping[str, Any]) -> dict[str, Any]:
    changes = dict(table)
    if "base" not in changes:
        return _merge_tables({}, changes)
    name = str(changes.pop("base"))
    if name not in BUILTIN_STUDIES:
        hint = suggest_name(name, BUILTIN_STUDIES)
        raise InputError(f"base = '{name}' is not a built-in study. {hint}")
    base = parse_toml(BUILTIN_STUDIES[name].read_text(encoding="utf-8"), name)
    return _merge_tables(_merge_base(base), changes)


def _merge_tables(
    base: Mapping[str, Any], changes: Mapping[str, Any], parent_key: str = ""
) -> dict[str, Any]:
    """Merge tables key by key, and replace any other value."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            old = base[key] if isinstance(base.get(key), Mapping) else {}
            is_dotted = key in _DOTTED_TABLES and parent_key not in _NAMED_TABLES
            value = old | flatten_table(value) if is_dotted else _merge_tables(old, value, key)
        merged[key] = value
    return merged


def _build_study(table: dict[str, Any], title: str, directory: Path) -> Study:
    _require_known(table, [*Heading.model_fields, *Experiment.model_fields, *_NAMED_TABLES, "base"])
    heading = {"title": title} | {k: table.pop(k) for k in Heading.model_fields if k in table}
    variant_tables, experiment_tables = (_pop_named_tables(table, key) for key in _NAMED_TABLES)
    experiments = {}
    for name, changes in (experiment_tables or {_DEFAULT_EXPERIMENT: {}}).items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,59}", name) or name == "claims":
            raise InputError(
                f"'{name:.60}' cannot name an experiment, because it is also a file name. Use up "
                "to 60 lower-case letters, digits and hyphens, and not 'claims'."
            )
        prefix = f"experiments.{name}." if experiment_tables else ""
        experiments[name] = _validate_table(Experiment, _merge_tables(table, changes), prefix)
        _validate_axes(experiments[name], prefix)
    variants = {k: _validate_table(Variant, x, f"variants.{k}.") for k, x in variant_tables.items()}
    for name, variant in variants.items():
        if bool(variant.policy) == bool(variant.policies):
            problem = "conflicts with 'policies'" if variant.policy else "is missing"
            raise InputError(
                f"'variants.{name}.policy' {problem}. Give either policy, or policies with one "
                "entry for each training seed."
            )
    study = Study(_validate_table(Heading, heading, ""), variants, experiments, directory)
    for experiment in experiments.values():
        _require_distinct_labels(experiment.schemes, study.labels)
    return study


def _require_distinct_labels(schemes: list[str], labels: Mapping[str, str]) -> None:
    """Two schemes with one label would share a legend entry and a row of constraints."""
    owners: dict[str, str] = {}
    for scheme in schemes:
        label = labels.get(scheme, scheme)
        if (owner := owners.setdefault(label, scheme)) != scheme:
            raise InputError(f"labels: '{owner}' and '{scheme}' are both labelled '{label}'.")


def _pop_named_tables(table: dict[str, Any], key: str) -> Mapping[str, Mapping[str, Any]]:
    value = table.pop(key, {})
    if not isinstance(value, Mapping) or not all(isinstance(x, Mapping) for x in value.values()):
        raise InputError(f"'{key}' must hold one table for each name, as in [{key}.mine].")
    return value


def _validate_table(model: type[Model], table: Mapping[str, Any], prefix: str) -> Model:
    _require_known(table, list(model.model_fields), prefix)
    try:
        return model.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        key, field = ".".join(map(str, first["loc"])), model.model_fields[str(first["loc"][0])]
        if first["type"] == "missing":
            raise InputError(f"'{prefix}{key}' is missing. {field.description}") from None
        reason = first["msg"].replace("Input", "it").removeprefix("Value error, ")
        raise InputError(
            f"{prefix}{key} = {first['input']!r:.60}: {reason}. {field.description}"
        ) from None


def _require_known(table: Mapping[str, Any], known_keys: list[str], prefix: str = "") -> None:
    for key in table:
        if key not in known_keys:
            hint = suggest_name(key, known_keys)
            raise InputError(f"Unknown key '{prefix}{key}'. {hint} Settings go under 'set'.")


def _validate_axes(experiment: Experiment, prefix: str) -> None:
    for key in sorted(experiment.axes.keys() & {*experiment.test_axes, *experiment.test}):
        raise InputError(f"'{key}' is in {prefix}axes, so it cannot be changed for testing too.")
    if experiment.x and experiment.x not in experiment.all_axes:
        hint = suggest_name(experiment.x, experiment.all_axes)
        raise InputError(f"{prefix}x = '{experiment.x}' is not an axis. {hint}")
