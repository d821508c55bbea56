"""The distributed problem as a PettingZoo parallel environment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.core.errors import InputError
from v2xlab.core.extras import require_extra
from v2xlab.envs.actions import validate_indices
from v2xlab.envs.factory import SplitName
from v2xlab.envs.wrappers.stepper import RENDER_MODES, Stepper

with require_extra("envs"):
    from gymnasium import spaces
    from pettingzoo import ParallelEnv

_INTEGER_TYPES = {int, np.int64, np.int32}


class LinksEnv(ParallelEnv):
    """A PettingZoo `ParallelEnv` whose agents are the V2V links or, under broadcast, the vehicles.

    All agents stay until the episode ends. An action is `level * bands + band`. Every agent gets
    the team reward, unless a reward plugin returns one reward for each agent.

    Args:
        scenario: A preset's name, a TOML file or a `Scenario`.
        overrides: Settings to change, by dotted key.
        split: `train`, `validation` or `test`. With `test`, the drops are those of `evaluate`.
        render_mode: `rgb_array`, `ansi` or None.
    """

    metadata = {"name": "v2xlab_v0", "render_modes": RENDER_MODES, "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        scenario: ScenarioSource = DEFAULT_SCENARIO,
        *,
        overrides: Overrides = None,
        split: SplitName = "train",
        render_mode: str | None = None,
    ) -> None:
        self.scenario, self.render_mode = load_scenario(scenario, overrides), render_mode
        self._stepper = stepper = Stepper(self.scenario, split, 1, render_mode)
        sizes, bound = stepper.sizes, stepper.feature_bound
        self._action_count = count = self.scenario.action_count
        self._reward_row = 1 if sizes.is_reward_shared else -1
        agents = [f"{stepper.spec.agent_name}_{i}" for i in range(sizes.link_count)]
        self.possible_agents, self.agents = agents, list[str]()
        shape = (sizes.feature_count,)
        self.observation_spaces = {x: spaces.Box(-bound, bound, shape, np.float32) for x in agents}
        self.action_spaces = {x: spaces.Discrete(count) for x in agents}
        self.state_space = spaces.Box(-bound, bound, (sizes.state_size,), np.float32)
        # An inactive agent is allowed one action, at the lowest power level.
        inactive_mask = np.arange(count) == count - self.scenario.spectrum.bands
        self._action_masks = inactive_mask.astype(np.int8), np.ones(count, np.int8)

    def observation_space(self, agent: str) -> spaces.Space:
        """Return the `Box` of the agent's features."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        """Return the `Discrete` space of the agent's actions."""
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Start the next episode, or the first of `seed`. Return the observations and the infos."""
        observation, results = self._stepper.reset(seed)
        self.agents = self.possible_agents[:]
        infos = self._build_infos(results[..., 0].tolist())
        return dict(zip(self.agents, observation[0], strict=True)), infos

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        """Return the observations, rewards, terminations, truncations and infos, by agent."""
        agents, stepper = self.possible_agents, self._stepper
        # After the end of an episode, the stepper raises the error that explains it.
        parsed = self._parse_actions(actions) if self.agents else np.zeros(0)
        observation, results = stepper.step(parsed)
        rows, (terminated, truncated) = results[..., 0].tolist(), stepper.get_done_flags()
        if terminated or truncated:
            self.agents = []
        return (
            dict(zip(agents, observation[0], strict=True)),
            dict(zip(agents, rows[self._reward_row], strict=True)),
            dict.fromkeys(agents, terminated),
            dict.fromkeys(agents, truncated),
            self._build_infos(rows),
        )

    def state(self) -> NDArray:
        """Return the global state for a centralised critic, `[value]`."""
        return self._stepper.global_state()[0]

    def render(self) -> Any:
        """Return an RGB image `[height, width, 3]`, text or None, as `render_mode` selects."""
        frames = self._stepper.render()
        return frames and frames[0]

    def _build_infos(self, rows: list[list[float]]) -> dict[str, dict[str, Any]]:
        masks = self._action_masks
        infos = [{"active": x > 0, "action_mask": masks[x > 0].copy()} for x in rows[0]]
        for name, values in zip(self._stepper.sizes.info_per_link, rows[2:], strict=False):
            for info, value in zip(infos, values, strict=True):
                info[name] = value
        return dict(zip(self.possible_agents, infos, strict=True))

    def _parse_actions(self, actions: dict) -> NDArray:
        agents, count = self.possible_agents, self._action_count
        try:
            values = list(map(actions.__getitem__, agents))
        except (KeyError, TypeError, IndexError, AttributeError):
            values = []
        if not values or len(actions) != len(agents):
            actual = list(actions) if isinstance(actions, dict) else type(actions).__name__
            raise InputError(
                f"step takes a dict with an action for each of {agents[0]} to {agents[-1]}, not "
                f"{actual!s:.200}."
            )
        are_integers = _INTEGER_TYPES.issuperset(map(type, values))
        if not (are_integers and 0 <= min(values) <= max(values) < count):
            values = [validate_indices(actions[x], {}, count, f"Actions of {x}") for x in agents]
        return np.array([values], np.int32)


pettingzoo_env = LinksEnv
