"""Cached jobs, resumed runs and imported policies follow the user's current code and data."""

import importlib
import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import v2xlab
from v2xlab import InputError
from v2xlab.core import fingerprints
from v2xlab.core import registry as plugins
from v2xlab.core.importing import import_user_module
from v2xlab.experiments.config import load_study
from v2xlab.experiments.planner import Plan
from v2xlab.training.api import make_run_config
from v2xlab.training.digests import (
    digest_evaluation_inputs,
    digest_training_inputs,
    fingerprint_plugins,
)
from v2xlab.training.policy_sources import resolve_policy
from v2xlab.training.trainer import Trainer

DATA = Path(__file__).parent / "data"
SHORT = {"traffic.deadline_ms": 10, "traffic.payload_bytes": 300}
LOSS_PLUGIN = """
import v2xlab
from stale_params import LOSS_DB

@v2xlab.plugin("v2i_loss")
def extra(path):
    return path.standard_db + LOSS_DB + 0
"""


@pytest.fixture(autouse=True)
def _isolate_imports(tmp_path, monkeypatch):
    registered = dict(plugins.REGISTERED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(fingerprints, "_latest_calls", {})
    yield
    plugins.REGISTERED.clear()
    plugins.REGISTERED.update(registered)
    for name in [name for name in sys.modules if name.startswith("stale_")]:
        del sys.modules[name]


@pytest.fixture
def cache_clears(monkeypatch):
    """Counts instead of clearing, which would make every later test compile again."""
    calls = []
    monkeypatch.setattr(fingerprints, "invalidate_traces", lambda: calls.append(None))
    return calls


def write_file(name, text):
    """Every version has the same mtime, so a .pyc file of equal source size looks current."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))


def load_function(name):
    return resolve_policy(name).decide.code


def make_plan(**study):
    study = {"scenario": "paper-amarl", "schemes": ["silent"], "drops": 40} | study
    return Plan(load_study(study), Path("out"))


def test_sweep_follows_an_edited_plugin_and_its_data_file(monkeypatch):
    def run_sweep():
        study = {"scenario": "paper-amarl", "schemes": ["silent"], "drops": 40}
        study["set"] = SHORT | {"plugins.v2i_loss": "extra"}
        result = v2xlab.sweep(study, out="out", progress=False)
        means = result.tables["results"].set_index("metric")["mean"]
        return means["v2i_sum_rate_mbps"], result.cells_run

    monkeypatch.setattr(
        "v2xlab.reporting.study_page.render_figure", lambda *_: b"<svg/>"
    )  # It is slow.
    write_file("stale_params.py", "LOSS_DB = 0")
    write_file("stale_loss.py", LOSS_PLUGIN)
    importlib.import_module("stale_loss")
    original_mbps, _ = run_sweep()
    assert run_sweep() == (original_mbps, 0)

    write_file("loss.txt", "30")
    reading = "float(__import__('pathlib').Path('loss.txt').read_text())"
    write_file("stale_loss.py", LOSS_PLUGIN.replace("+ 0", f"+ {reading}"))
    edited_mbps, _ = run_sweep()
    assert edited_mbps < original_mbps / 2
    write_file("loss.txt", "00")
    assert run_sweep()[0] == pytest.approx(original_mbps)


@pytest.mark.parametrize("load", [importlib.import_module, import_user_module])
def test_job_keys_follow_an_edited_helper_module(load, tiny_overrides, cache_clears):
    def list_keys():
        plan = make_plan(schemes=["amarl"], set=tiny_overrides | {"plugins.v2i_loss": "extra"})
        (point,) = plan.points
        return point.trainings[0].directory, point.evaluations[0].inputs_hash

    write_file("stale_params.py", "LOSS_DB = 1")
    write_file("stale_loss.py", LOSS_PLUGIN)
    load("stale_loss")
    original = list_keys()
    assert list_keys() == original
    write_file("stale_params.py", "LOSS_DB = 2")
    assert all(new != old for new, old in zip(list_keys(), original, strict=True))


def test_every_plugin_module_follows_a_shared_helper(cache_clears):
    write_file("stale_params.py", "LOSS_DB = 1")
    for name in ("first", "second"):
        write_file(f"stale_{name}.py", LOSS_PLUGIN.replace("extra", name))
    modules = [importlib.import_module(f"stale_{name}") for name in ("first", "second")]
    write_file("stale_params.py", "LOSS_DB = 2")
    plugins.reload_edited_plugins()
    assert [module.LOSS_DB for module in modules] == [2, 2]
    modules[0].LOSS_DB = 3
    plugins.reload_edited_plugins()
    assert modules[0].LOSS_DB == 3


def test_plugin_imported_from_outdated_bytecode_is_reloaded(cache_clears):
    write_file("stale_params.py", "LOSS_DB = 1")
    write_file("stale_loss.py", LOSS_PLUGIN)
    importlib.import_module("stale_params")
    del sys.modules["stale_params"]
    write_file("stale_params.py", "LOSS_DB = 2")
    module = importlib.import_module("stale_loss")
    assert module.LOSS_DB == 1
    plugins.reload_edited_plugins()
    assert module.LOSS_DB == 2


@pytest.mark.parametrize("kind", ["reward", "view", "v2v_loss", "v2i_loss"])
def test_fingerprint_covers_a_closure_inside_the_users_jit(kind, tiny_overrides, cache_clears):
    table = np.zeros(5000, np.float32)
    lookup = jax.jit(lambda index: jnp.asarray(table.copy())[index])
    read_input = {
        "reward": lambda slot: slot.standard,
        "view": lambda view: view.load[:, None],
    }.get(kind, lambda path: path.standard_db)
    v2xlab.plugin(kind, "tabled")(lambda argument: lookup(read_input(argument).astype(int)))
    config = make_run_config(
        "amarl", "paper-amarl", tiny_overrides | {f"plugins.{kind}": "tabled"}, 0, None
    )
    original = fingerprint_plugins(config.scenario, config)
    assert original[f"plugins.{kind}"]
    assert (fingerprint_plugins(config.scenario, config), len(cache_clears)) == (original, 0)
    table[2500] = 1
    assert fingerprint_plugins(config.scenario, config) != original
    assert len(cache_clears) == 1


def test_fingerprint_covers_a_network(tiny_overrides, cache_clears):
    source = (Path(__file__).parents[1] / "examples" / "network.py").read_text()
    write_file("net.py", source.replace("(value + adv", "(SCALE * value + adv") + "SCALE = 1\n")
    module = import_user_module("net.py")
    config = make_run_config("dueling", "paper-amarl", tiny_overrides, 0, None)
    original = digest_training_inputs(config)
    assert all(original[key] for key in ("algorithm", "algorithm.make_policy"))
    assert digest_training_inputs(config) == original
    module.SCALE = 2
    assert not digest_training_inputs(config).items() & original.items()


def test_only_the_training_digest_covers_an_algorithms_loss(cache_clears):
    # Replacing the definition from another test file would count as an invalidation.
    plugins.REGISTERED.pop(("algorithm", "recurrent-ac"), None)
    source = (Path(__file__).parents[1] / "examples" / "recurrent_actor_critic.py").read_text()
    write_file("agent.py", source.replace("loss = 0.5 *", "loss = SCALE *") + "SCALE = 0.5\n")
    module = import_user_module("agent.py")
    config = make_run_config("recurrent-ac", "paper-amarl", SHORT, 0, None)
    original = digest_training_inputs(config)
    module.SCALE = 1.0
    edited = digest_training_inputs(config)
    assert [key for key in original if original[key] != edited[key]] == ["algorithm"]
    assert len(cache_clears) == 1
    assert digest_evaluation_inputs(config.scenario, config).items() < original.items()


def test_job_with_a_python_callback_is_never_reused(cache_clears):
    @v2xlab.plugin("v2i_loss")
    def call_numpy(path):
        return jax.pure_callback(np.abs, path.standard_db, path.standard_db)

    first, second = (make_plan(set={"plugins.v2i_loss": "call_numpy"}) for _ in range(2))
    assert first.jobs[0].inputs_hash != second.jobs[0].inputs_hash


def test_result_is_discarded_if_a_plugin_changes_after_planning(monkeypatch, cache_clears):
    loss_db = [0]
    v2xlab.plugin("v2i_loss", "extra")(lambda path: path.standard_db + loss_db[0])
    (job,) = make_plan(set={"plugins.v2i_loss": "extra"}).list_unfinished_jobs()
    loss_db[0] = 30
    monkeypatch.setattr("v2xlab.experiments.jobs.measure_prepared", lambda *_: [None])
    with pytest.raises(InputError, match=r"plugins\.v2i_loss.*discarded"):
        job.run(lambda *_: None)


def test_jax_policy_follows_its_closure():
    power_mw = [0.0]

    class Constant(v2xlab.Policy):
        def __call__(self, memory, view, noise):
            shape = view.load.shape
            return memory, v2xlab.Allocation(jnp.zeros(shape, int), jnp.full(shape, power_mw[0]))

    def measure_power_mw():
        options = {"overrides": SHORT, "drops": 4, "progress": False}
        result = v2xlab.evaluate(Constant(), "paper-amarl", **options)
        return result["Constant"]["v2v_power_mw"].mean

    assert measure_power_mw() == 0
    power_mw[0] = 100.0
    assert measure_power_mw() == pytest.approx(100)


@pytest.mark.parametrize(
    "source",
    [
        "from params import BAND\ndef rule(view): return BAND",
        "def rule(view):\n    import params\n    return params.BAND",
    ],
)
def test_files_with_equal_names_use_their_own_helpers(source):
    for band, directory in enumerate(("old", "new")):
        write_file(f"{directory}/policy.py", source)
        write_file(f"{directory}/params.py", f"BAND = {band}")
    rules = [load_function(f"{directory}/policy.py:rule") for directory in ("old", "new")]
    assert [rule(None) for rule in rules] == [0, 1]


@pytest.mark.parametrize("name", ["stale_package/policy.py:rule", "stale_package.policy:rule"])
def test_named_policy_is_read_from_disk_at_each_call(name):
    source = "from pathlib import Path\nfrom .params import BAND\n"
    source += "DATA = int(Path('data.txt').read_text())\ndef rule(view): return BAND, DATA, {}"
    write_file("stale_package/__init__.py", "")
    for version in (1, 2):
        write_file("stale_package/policy.py", source.format(version))
        write_file("stale_package/params.py", f"BAND = {version}")
        write_file("data.txt", str(version))
        assert load_function(name)(None) == (version,) * 3


def test_helper_that_the_program_imported_is_shared_until_edited():
    write_file("stale_params.py", "BAND = 1")
    write_file("policy.py", "from stale_params import BAND\ndef rule(view): return BAND")
    importlib.import_module("stale_params").BAND = 2
    assert load_function("policy.py:rule")(None) == 2
    write_file("stale_params.py", "BAND = 3")
    assert load_function("policy.py:rule")(None) == 3


def test_resume_requires_the_plugin_that_the_run_began_with(tiny_overrides, cache_clears):
    def register_plugin(loss_db):
        v2xlab.plugin("v2i_loss", "extra")(lambda path: path.standard_db + loss_db)

    register_plugin(3)
    config = make_run_config(
        "amarl", "paper-amarl", tiny_overrides | {"plugins.v2i_loss": "extra"}, 0, None
    )
    Path("run").mkdir()
    Trainer(config, Path("run")).advance()
    checkpoint = Path("run/checkpoint.safetensors").read_bytes()
    register_plugin(30)
    with pytest.raises(InputError, match=r"Cannot resume.*plugins\.v2i_loss' has changed"):
        v2xlab.train("amarl", out="run", resume=True, progress=False)
    assert Path("run/checkpoint.safetensors").read_bytes() == checkpoint
    register_plugin(3)
    assert len(v2xlab.train("amarl", out="run", resume=True, progress=False).metrics()) == 50


def test_resume_requires_the_same_starting_weights(run, tiny_overrides):
    shutil.copytree(run.path, "start")
    overrides = tiny_overrides | {"train.start_from": "start"}
    v2xlab.train("amarl", "paper-amarl", out="run", overrides=overrides, progress=False)
    shutil.copy("run/last.safetensors", "start/weights.safetensors")
    with pytest.raises(InputError, match=r"weights\.safetensors has changed"):
        v2xlab.train("amarl", out="run", resume=True, progress=False)
    shutil.rmtree("start")
    assert v2xlab.train("amarl", out="run", resume=True, progress=False).best_episode


def test_format_6_run_opens_and_format_5_resumes_without_plugin_digests(caplog):
    v2xlab.plugin("v2i_loss", "extra")(lambda path: path.standard_db + 3)
    run = v2xlab.open_run(shutil.copytree(DATA / "run_format_6", "run"))
    stored = json.loads(Path("run/run.json").read_text())
    assert (stored["format_version"], list(stored["sha256"])) == (6, ["plugins.v2i_loss"])
    Path("run/run.json").write_text(json.dumps(stored | {"format_version": 5, "sha256": {}}))
    Trainer(run.run_config, run.path).require_same_run()
    assert "cannot show whether" in caplog.text


@pytest.mark.parametrize("version", [6, 7])
def test_a_reward_plugins_digest_is_compared_from_format_7(
    version, tiny_overrides, caplog, cache_clears
):
    v2xlab.plugin("reward", "doubled")(lambda record: 2 * record.standard)
    config = make_run_config(
        "amarl", "paper-amarl", tiny_overrides | {"plugins.reward": "doubled"}, 0, None
    )
    stored = config.to_dict() | {"format_version": version, "sha256": {"plugins.reward": "0" * 64}}
    write_file("run/run.json", json.dumps(stored))
    with pytest.raises(InputError, match="has changed") if version == 7 else nullcontext():
        Trainer(config, Path("run")).require_same_run()
    assert ("older format" in caplog.text) == (version == 6)


@pytest.mark.parametrize("name", ["v2xnet", "random", "vdn"])
def test_run_directory_with_a_builtin_name_is_ambiguous(name, run):
    shutil.copytree(run.path, name)
    with pytest.raises(InputError, match=rf"ambiguous.*\./{name}"):
        v2xlab.evaluate(name)
    assert resolve_policy(f"./{name}").run_config.algorithm == "amarl"
    if name == "random":
        with pytest.raises(InputError, match="ambiguous"):
            make_plan(schemes=[name])


def test_budget_and_environments_follow_a_plugins_data():
    data = {"loss_db": 0}
    v2xlab.plugin("v2i_loss", "extra")(lambda path: path.standard_db + data["loss_db"])
    overrides = {"plugins.v2i_loss": "extra", "traffic.deadline_ms": 2}
    slot = {"positions_m": [[0, 0], [9, 0]], "link_tx": [0], "link_rx": [1]}

    def measure():
        explained = v2xlab.budget(slot | {"band": [0], "power_dbm": [0]}, overrides=overrides)
        env = v2xlab.gymnasium_env("paper-amarl", overrides=overrides)
        env.reset(seed=0)
        info = env.step(np.zeros(env.action_space.shape, int))[-1]
        return explained.loss_v2i_db[0, 0], info["v2i_sum_rate_mbps"]

    loss_db, rate_mbps = measure()
    data["loss_db"] = 60
    new_loss_db, new_rate_mbps = measure()
    assert new_loss_db == pytest.approx(loss_db + 60)
    assert new_rate_mbps < rate_mbps / 2
