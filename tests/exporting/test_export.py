import os
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import v2xlab
from v2xlab import InputError
from v2xlab.core.jit import jit_filtered
from v2xlab.envs.factory import make_environment
from v2xlab.exporting import onnx_models
from v2xlab.policies.rollout import rollout_episode
from v2xlab.training.policy_sources import prepare_policy, resolve_policy

TESTS = Path(__file__).parents[1]


def record_measurements(source, scenario, keys, drops):
    """Return the model's inputs and the policy's actions in simulation, `[slot, drop, ...]`."""
    env, (policy, _) = make_environment(scenario), prepare_policy(scenario, resolve_policy(source))

    def select_fields(slot):
        view = env.observe(slot.state, "local")
        return view, slot.record.sent

    run_episodes = jit_filtered(
        lambda keys: rollout_episode(env, policy, env.create_drops(keys), select_fields)[1]
    )
    view, sent = jax.device_get(run_episodes(keys(drops)))
    radio, station, spectrum = scenario.vehicle, scenario.base_station, scenario.spectrum
    noise_dbm = spectrum.noise_dbm_per_hz + 10 * np.log10(spectrum.bandwidth_mhz * 1e6)
    v2v_db = 2 * radio.antenna_gain_dbi - radio.noise_figure_db - noise_dbm
    v2i_db = radio.antenna_gain_dbi + station.antenna_gain_dbi - station.noise_figure_db - noise_dbm

    def to_model_axes(values):
        return values.T.transpose(-1, *range(values.ndim - 1))

    def to_db(values):
        with np.errstate(divide="ignore"):
            return 10 * np.log10(to_model_axes(values).astype(float))

    payload = scenario.traffic.payload_bytes if scenario.traffic.has_payload else 0
    measured = {
        "interference_dbm": to_db(view.sensed_lin) + noise_dbm,
        "uplink_dbm": to_db(view.uplink_lin) + noise_dbm,
        "own_loss_db": v2v_db - to_db(view.own_gain_lin),
        "incoming_loss_db": v2v_db - to_db(view.incoming_gain_lin),
        "loss_to_bs_db": v2i_db - to_db(view.bs_gain_lin),
        "mean_loss_to_bs_db": v2i_db - to_db(view.slow_bs_gain_lin),
        "mean_incoming_loss_db": v2v_db - to_db(view.slow_incoming_gain_lin),
        "remaining_bytes": to_model_axes(view.load) * payload,
        "remaining_ms": np.outer(view.time_left, [scenario.traffic.deadline_ms] * drops),
    }
    measured = {name: values.astype(np.float32) for name, values in measured.items()}
    exact = {
        "neighbours": to_model_axes(view.neighbours),
        "receiver_sends": to_model_axes(view.sent_by_receiver),
    }
    return (
        measured | exact,
        to_model_axes(sent.band),
        to_model_axes(sent.power_mw),
        to_model_axes(view.load) > 0,
    )


def load_model(path):
    _, _, onnxruntime = onnx_models.import_onnx_libraries()
    model = onnxruntime.InferenceSession(path)
    return lambda inputs: model.run(None, {x.name: inputs[x.name] for x in model.get_inputs()})


def merge_batch_axes(values):
    return values.reshape(-1, *values.shape[2:])


def test_a_trained_run_chooses_the_same_actions_on_10000_observations(run, keys, tmp_path):
    (model,) = v2xlab.export(run.path, out=tmp_path / "a.onnx")
    assert model.inputs == {"interference_dbm": (4, 4), "remaining_bytes": (4,), "remaining_ms": ()}
    measured, band, power_mw, active = jax.tree.map(
        merge_batch_axes, record_measurements(run, run.scenario, keys, 1000)
    )
    selected, chosen_mw = load_model(model.path)(measured)
    assert len(band) == 10_000
    assert len(np.unique(band)) > 1
    assert (selected != band).sum() <= 2
    assert not active.all()
    assert (~np.isclose(chosen_mw, power_mw, rtol=1e-5)).sum() <= 2
    assert str(run.path.parent).encode() not in model.path.read_bytes()
    assert b"site-packages" not in model.path.read_bytes()


def test_v2xnet_carries_its_state_through_an_episode(keys, tmp_path):
    scenario = v2xlab.load_scenario(
        "urban", {"messages.neighbours": 3, "fading.model": "independent"}
    )
    (model,) = v2xlab.export("v2xnet", scenario, out=tmp_path / "a.onnx")
    measured, band, _, active = record_measurements("v2xnet", scenario, keys, 16)
    decide, memory = load_model(model.path), np.zeros((16, *model.inputs["memory"]), np.float32)
    agrees = []
    for slot in range(scenario.slots):
        selected, _, memory = decide({k: v[slot] for k, v in measured.items()} | {"memory": memory})
        agrees += list((selected == band[slot])[active[slot]])
    assert len(agrees) > 2000
    # After a tie, the replayed measurements no longer follow from the model's own choices.
    assert np.mean(agrees) > 0.995


@pytest.mark.parametrize("source", ["v2xnet-bs", TESTS / "data" / "run_format_2"])
def test_the_split_models_agree_with_the_whole_model(
    source, short_priority_overrides, keys, tmp_path, monkeypatch, capfd
):
    scenario = v2xlab.load_scenario(
        "paper-priority", short_priority_overrides | {"feedback.bits": 6}
    )
    whole, vehicle, station = v2xlab.export(source, scenario, out=tmp_path / "m.onnx")
    assert list(station.inputs) == ["feedback"]
    measured, band, *_ = jax.tree.map(
        merge_batch_axes, record_measurements(source, scenario, keys, 100)
    )
    encode = load_model(vehicle.path)
    feedback = [
        encode({k: v[:, link] for k, v in measured.items() if v.ndim > 1} | {"link": index})[0]
        for link, index in enumerate(np.arange(4, dtype=np.int32)[:, None].repeat(len(band), 1))
    ]
    for selected in (
        load_model(station.path)({"feedback": np.stack(feedback, 1)}),
        load_model(whole.path)(measured),
    ):
        assert (selected[0] == band).mean() > 0.998

    monkeypatch.setattr(sys, "argv", ["deploy.py", str(tmp_path / "m")])
    runpy.run_path(str(TESTS.parent / "examples" / "deploy.py"))
    printed, warned = capfd.readouterr()
    assert not warned
    assert printed.count(", 10 mW") == 4


class StochasticPolicy(v2xlab.Policy):
    def __call__(self, memory, view, noise):
        return None, v2xlab.Allocation(noise.integer(jnp.ones((4, 1)), 4), view.load)


@pytest.mark.parametrize(
    ("policy", "name", "pattern"),
    [
        (StochasticPolicy(), "a.onnx", "draws random numbers"),
        ("silent", "a.onnx", "reads no measurement"),
        (np.zeros_like, "a.onnx", "not written in JAX"),
        ("v2xnet", "weights.safetensors", "end in .onnx"),
    ],
)
def test_an_unsupported_policy_or_path_is_rejected(policy, name, pattern, tmp_path):
    with pytest.raises(InputError, match=pattern):
        v2xlab.export(policy, "paper-amarl", out=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_model_that_disagrees_with_its_policy_is_not_written(tmp_path, monkeypatch):
    batched = onnx_models._build_batched_model

    def build_faulty_model(graph, descriptions):
        return batched(graph._replace(function=lambda x: graph.function(-x)), descriptions)

    monkeypatch.setattr(onnx_models, "_build_batched_model", build_faulty_model)
    with pytest.raises(InputError, match="disagrees"):
        v2xlab.export("least-interference", "paper-amarl", out=tmp_path / "a.onnx")


@pytest.mark.parametrize("library", ["jax2onnx", "onnxruntime"])
def test_a_missing_library_gives_the_install_command(library, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=r"pip install '\.\[export\]'"):
        v2xlab.export("least-interference", out=tmp_path / "a.onnx")


def test_telemetry_is_disabled_by_a_call_and_not_by_an_import(monkeypatch):
    onnx_models.import_onnx_libraries()  # So that onnxruntime is never imported with telemetry.
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    module = runpy.run_path(onnx_models.__file__)
    assert "ORT_DISABLE_TELEMETRY" not in os.environ
    module["import_onnx_libraries"]()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
