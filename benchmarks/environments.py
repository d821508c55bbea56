"""Slots per second through each environment, resets included. Run it on an idle machine."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_header, print_row

import v2xlab

SECONDS = 3.0
Episode = Callable[[], object]


def sample_actions(scenario: v2xlab.Scenario, *batch: int) -> np.ndarray:
    shape = (scenario.slots, *batch, scenario.links.count)
    return np.random.default_rng(0).integers(scenario.action_count, size=shape)


def make_pettingzoo_runner(scenario: v2xlab.Scenario, _: int) -> Episode:
    env, action_rows = v2xlab.pettingzoo_env(scenario), sample_actions(scenario)
    actions = [dict(zip(env.possible_agents, each, strict=True)) for each in action_rows]
    return lambda: (env.reset(), [env.step(each) for each in actions])


def make_gymnasium_runner(scenario: v2xlab.Scenario, _: int) -> Episode:
    env, actions = v2xlab.gymnasium_env(scenario, joint=False), sample_actions(scenario)
    return lambda: (env.reset(), [env.step(each) for each in actions])


def make_vector_runner(scenario: v2xlab.Scenario, copies: int) -> Episode:
    env = v2xlab.gymnasium_vector_env(scenario, copies)
    actions = [env.action_space.sample() for _ in range(scenario.slots)]
    return lambda: (env.reset(), [env.step(each)[1] for each in actions])


def make_functional_runner(scenario: v2xlab.Scenario, copies: int) -> Episode:
    env, actions = (
        v2xlab.jax_env(scenario),
        jnp.asarray(sample_actions(scenario, copies).swapaxes(1, 2)),
    )
    rollout = jax.jit(
        lambda drops, actions: jax.lax.scan(env.step, env.reset(drops)[0], actions)[1]
    )
    return lambda: jax.block_until_ready(rollout(jnp.arange(copies), actions))


# The interface, its copies, the preset, and its links and bands.
CASES = [
    (make_pettingzoo_runner, 1, "paper-amarl", 4, 4),
    (make_pettingzoo_runner, 1, "paper-amarl", 20, 20),
    (make_pettingzoo_runner, 1, "paper-amarl", 100, 100),
    (make_pettingzoo_runner, 1, "paper-liang", 4, 4),
    (make_pettingzoo_runner, 1, "paper-liang", 20, 20),
    (make_pettingzoo_runner, 1, "paper-priority", 4, 4),
    (make_pettingzoo_runner, 1, "urban", 8, 4),
    (make_gymnasium_runner, 1, "paper-amarl", 4, 4),
    (make_vector_runner, 256, "paper-amarl", 4, 4),
    (make_vector_runner, 256, "paper-amarl", 20, 20),
    (make_vector_runner, 256, "paper-liang", 4, 4),
    (make_vector_runner, 256, "paper-priority", 4, 4),
    (make_vector_runner, 256, "urban", 8, 4),
    (make_functional_runner, 256, "paper-amarl", 4, 4),
]


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    print_header(
        "Interface", "Copies", "Scenario", "Links x bands", "Start (s)", "Slots per second"
    )
    for make_runner, copies, preset, links, bands in CASES:
        sizes = {"links.count": links, "spectrum.bands": bands}
        sizes |= {"mobility.vehicles": links} if preset != "urban" else {}
        scenario, start_s = v2xlab.load_scenario(preset, sizes), time.perf_counter()
        run_episode = make_runner(scenario, copies)
        run_episode()
        ready_s, episodes = time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - ready_s) < SECONDS:
            run_episode()
            episodes += 1
        rate = round(episodes * copies * scenario.slots / elapsed_s, -1)
        case = make_runner.__name__.split("_")[1], copies, f"`{preset}`", f"{links} x {bands}"
        print_row(*case, f"{ready_s - start_s:.1f}", f"{rate:,.0f}")


if __name__ == "__main__":
    main()
