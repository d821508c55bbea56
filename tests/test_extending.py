"""Plugins, and the examples that show them."""

import json
import runpy
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import v2xlab
from v2xlab import InputError
from v2xlab.core import registry as plugins
from v2xlab.core.importing import import_user_module
from v2xlab.training.trainer import Trainer

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT = {"traffic.deadline_ms": 10, "traffic.payload_bytes": 300}
SLOT = {"positions_m": [[0, 0], [300, 0], [0, 50]], "link_tx": [0], "link_rx": [1], "band": [0]}
SLOT |= {"power_dbm": [23], "uplink_tx": [2]}


@pytest.fixture(scope="module", autouse=True)
def _examples():
    for name in ("own_model.py", "network.py"):
        import_user_module(name, EXAMPLES)


def evaluate_with_plugins(policies, **named):
    overrides = SHORT | {f"plugins.{kind}": name for kind, name in named.items()}
    return v2xlab.evaluate(policies, "paper-amarl", overrides=overrides, drops=40, progress=False)


def test_path_loss_plugins_replace_the_builtin_models():
    @v2xlab.plugin("v2i_loss")
    def free_space(path):
        return 20 * jnp.log10(path.distance_m) + 38.5

    overrides = {"plugins.v2v_loss": "two_ray", "plugins.v2i_loss": "free_space"}
    slot = v2xlab.budget(SLOT, overrides=overrides).to_dict()
    assert slot["loss_v2v_db"][0][1][0] == pytest.approx(40 * np.log10(300 / 1.5), abs=1e-3)
    to_station_m = np.linalg.norm([375, 649.5, 23.5])
    assert slot["loss_v2i_db"][0][0] == pytest.approx(20 * np.log10(to_station_m) + 38.5, abs=1e-3)

    v2xlab.plugin("v2i_loss", "weaker")(lambda path: path.standard_db + 10)
    standard = v2xlab.evaluate(
        "random",
        "paper-amarl",
        overrides=SHORT | {"v2i_channel.loss_at_1km_db": 138.1},
        drops=40,
        progress=False,
    )
    own = evaluate_with_plugins("random", v2i_loss="weaker")["random"]["v2i_sum_rate_mbps"].mean
    assert own == pytest.approx(standard["random"]["v2i_sum_rate_mbps"].mean, rel=1e-5)


def test_a_reward_plugin_is_the_objective_and_a_new_definition_replaces_it():
    for factor in (1, 2):
        v2xlab.plugin("reward", "v2i")(lambda slot, x=factor: x * slot.budget.v2i_se.sum(axis=0))
        metrics = evaluate_with_plugins("silent", reward="v2i")["silent"]
        width_mhz = v2xlab.load_scenario("paper-amarl").spectrum.bandwidth_mhz
        rate_se = metrics["v2i_sum_rate_mbps"].mean / width_mhz
        assert metrics["objective"].mean == pytest.approx(factor * rate_se, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "reward", "pattern"),
    [
        ("transposed", lambda slot: slot.budget.v2v_se.T, r"'transposed' must return \(80,\)"),
        ("plain", lambda slot: np.log(slot.standard), "'plain' is compiled, so it needs jax.numpy"),
        ("nan", lambda slot: slot.standard * jnp.nan, "NaN or infinity: nan"),
    ],
)
def test_a_faulty_plugin_is_named(name, reward, pattern):
    v2xlab.plugin("reward", name)(reward)
    with pytest.raises(InputError, match=pattern):
        evaluate_with_plugins("silent", reward=name)


def test_code_that_would_ignore_a_plugin_rejects_it(tmp_path):
    with pytest.raises(InputError, match="only the built-in rewards"):
        evaluate_with_plugins("optimum", reward="fair")
    with pytest.raises(InputError, match=r"cannot be trained with plugins\.reward"):
        v2xlab.train("v2xnet", out=tmp_path, overrides={"plugins.reward": "fair"})
    with pytest.raises(InputError, match="Did you mean 'fair'"):
        evaluate_with_plugins("silent", reward="fare")


def test_a_plugin_network_learns_a_plugin_reward_from_a_plugin_view(
    tiny_overrides, tmp_path, monkeypatch
):
    v2xlab.plugin("reward", "band_two")(lambda slot: (slot.sent.band == 2).mean(axis=0))
    changes = tiny_overrides | {
        "plugins.reward": "band_two",
        "plugins.view": "coarse",
        "train.episodes": 200,
    }
    changes |= {"train.discount": 0, "train.updates_per_episode": 4, "train.validate_every": 100}
    run = v2xlab.train("dueling", "paper-amarl", out=tmp_path, overrides=changes, progress=False)
    assert run.network.layers.layers[0].weight.shape == (16, 5 + 4)
    # It keeps its own view although the evaluation's scenario names no view plugin.
    assert evaluate_with_plugins({"mine": run}, reward="band_two")["mine"]["objective"].mean > 0.95

    monkeypatch.delitem(plugins.REGISTERED, ("algorithm", "dueling"))
    with pytest.raises(InputError, match=r"Cannot open .* --plugin"):
        v2xlab.open_run(tmp_path)


@pytest.mark.parametrize("name", ["payload", "payload:run", "payload.py"])
def test_a_name_in_a_file_is_never_imported(name, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text("raise SystemExit('imported')")
    (tmp_path / "theirs.toml").write_text(f'plugins.reward = "{name}"')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"plugins\.reward"):
        v2xlab.evaluate("random", tmp_path / "theirs.toml", progress=False)


def test_tensorboard_logs_a_resumed_run_without_duplicates(tiny_overrides, tmp_path, monkeypatch):
    def read_curve(tag):
        events = EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}, False).Reload()
        values = ((x.step, x.tensor_proto.float_val[0]) for x in events.Tensors(tag))
        return np.array(list(values)).T

    def train():
        options = {
            "overrides": tiny_overrides,
            "resume": True,
            "tensorboard": True,
            "progress": False,
        }
        return v2xlab.train("amarl", "paper-amarl", out=tmp_path, **options)

    def advance_and_interrupt(trainer, advance=Trainer.advance):
        advance(trainer)
        assert list(read_curve("validation/objective")[0]) == [20]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", advance_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train()
    run = train()
    np.testing.assert_allclose(read_curve("train/loss").T, run.metrics()[["episode", "loss"]], 1e-6)
    logged = run.validation().query("metric == 'delivery_probability'")[["episode", "mean"]]
    np.testing.assert_allclose(read_curve("validation/delivery_probability").T, logged, 1e-6)


def test_the_rule_example_beats_random_on_both_metrics(capsys):
    result = runpy.run_path(str(EXAMPLES / "rule.py"), run_name="__main__")["result"]
    lead = result.difference("Steady", "random")
    assert min(lead[x].low for x in ("v2i_sum_rate_mbps", "delivery_probability")) > 0


def test_the_stable_baselines_example_runs(monkeypatch):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setattr(sys, "argv", ["sb3_ppo.py", "1600"])
    namespace = runpy.run_path(str(EXAMPLES / "sb3_ppo.py"))
    assert namespace["model"].num_timesteps == 1600
    assert 0.3 < namespace["result"]["ppo"]["delivery_probability"].mean <= 1


def test_the_notebook_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {}
    for cell in json.loads((EXAMPLES / "tour.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]).replace("EPISODES = 1000", "EPISODES = 4"), namespace)
    assert [x.policy for x in namespace["result"].results] == ["mine", "amarl", "random"]
    assert namespace["env"].render().std() > 10


@pytest.mark.parametrize(
    ("library", "module", "extra"),
    [
        ("pettingzoo", "envs.wrappers.pettingzoo", "envs"),
        ("distributed", "experiments.worker", "cluster"),
        ("distributed", "experiments.cluster", "cluster"),
    ],
)
def test_a_missing_extra_gives_its_install_command(library, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        runpy.run_path(str(Path(v2xlab.__file__).parent / f"{module.replace('.', '/')}.py"))
