"""The manual's programs run, and its generated reference is complete."""

import inspect
import json
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import v2xlab

ROOT_DIRECTORY = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"


def read_code_blocks(page, language):
    text = (DOCS_DIRECTORY / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(DOCS_DIRECTORY / "reference.py")))


def test_every_export_and_result_type_has_a_docstring(generator):
    items = [*generator.list_exports().values(), *generator.list_result_types()]
    # A dataclass or a named tuple without a docstring gets its signature as one.
    undocumented = [
        item.__name__
        for item in items
        if not item.__doc__ or item.__doc__.startswith(f"{item.__name__}(")
    ]
    assert not undocumented


def test_every_export_is_in_the_reference(generator):
    stub = (ROOT_DIRECTORY / "src" / "v2xlab" / "__init__.pyi").read_text()
    exports = set(re.findall(r" as (\w+)", stub))
    text = generator.render_api() + generator.render_fields(generator.list_array_types())
    listed = set(re.findall(r"(?:^### |:: v2xlab[\w.]*\.)(\w+)(?:\(\))?$", text, re.MULTILINE))
    assert exports and not exports - listed
    assert {"Comparison", "Sweep", "Run", "PolicyResult", "LinkBudget", "Gains"} <= listed


def test_every_observation_record_and_result_field_has_a_docstring(generator):
    classes = generator.list_array_types() + generator.list_result_types()
    undocumented = [
        f"{cls.__name__}.{name}"
        for cls in classes
        for name in generator.list_public_fields(cls)
        if not generator.get_field_docstring(cls, name)
    ]
    assert not undocumented


@pytest.mark.parametrize(
    ("block", "cls"),
    [
        ("observation_fields", "FullView"),
        ("record_fields", "PlayedSlot"),
        ("record_fields", "BroadcastSlot"),
    ],
)
def test_every_observation_and_record_field_is_in_the_reference(generator, block, cls):
    table = generator.TABLE_RENDERERS[block]()
    for name in inspect.signature(getattr(v2xlab, cls)).parameters:
        assert f"| `{name}` |" in table


def test_the_model_page_names_every_observation_field():
    text = (DOCS_DIRECTORY / "model.md").read_text(encoding="utf-8")
    assert not [x for x in inspect.signature(v2xlab.FullView).parameters if f"`{x}`" not in text]


def test_the_settings_reference_lists_every_setting_with_its_default(generator):
    tables = generator.render_scenario_settings()
    for name, value in v2xlab.Scenario().model_dump(mode="json").items():
        is_section = isinstance(value, dict)
        values = {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
        for key, default in values.items():
            assert f"| `{key}` | `{json.dumps(default)}` |" in tables
    assert "| `priority.NAME.links` | required |" in tables
    hyperparameters = generator.render_training_settings()
    assert "`[250, 180, 100]` for amarl, amarl-no-attention<br>" in hyperparameters
    assert "| `train.inner_steps` | `1` |" in hyperparameters


@pytest.mark.parametrize(
    ("page", "expected_output"),
    [
        ("usage.md", r"Estimate\(mean="),
        ("extending.md", r"Estimate\(mean="),
        ("own-policy.md", r"Estimate\(mean="),
        ("own-reward.md", r"Estimate\(mean="),
        ("own-metric.md", r"^Estimate\(mean=|^\(100, 4, 3\)$"),
        ("environments.md", r"^([1-4] of 4 links delivered|(\(256, 24\) )?\d+\.\d+)$"),
    ],
)
def test_python_examples_run(page, expected_output, capsys):
    examples = read_code_blocks(page, "python")
    assert examples
    for example in examples:
        exec(example, {"__name__": "example"})
        assert re.search(expected_output, capsys.readouterr().out, re.MULTILINE)


def test_quick_tests_in_the_makefile_exist():
    entries = re.findall(r"(tests/\S+\.py)(?:::(\w+))?", (ROOT_DIRECTORY / "Makefile").read_text())
    assert entries
    for path, name in entries:
        assert f"def {name}" in (ROOT_DIRECTORY / path).read_text()


def test_budget_example_has_a_working_link():
    (slot,) = read_code_blocks("usage.md", "json")
    assert v2xlab.budget(json.loads(slot)).v2v_se[0] > 1


def test_priority_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(*read_code_blocks("priority.md", "toml"))
    assert v2xlab.load_scenario("mine.toml").link_groups["priority"] == (0, 3, 5)
    shutil.copytree(Path(__file__).parent / "data" / "run_format_2", "runs/p")
    exec(*read_code_blocks("priority.md", "python"), {"__name__": "example"})
    assert re.fullmatch(r"\[[0-3] [0-3] [0-3] [0-3]\]\n", capsys.readouterr().out)
