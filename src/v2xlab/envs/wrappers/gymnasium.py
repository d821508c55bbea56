"""The centralised problem as Gymnasium environments: one agent decides for every link."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.core.errors import InputError
from v2xlab.core.extras import require_extra
from v2xlab.envs.actions import MAX_JOINT_ACTIONS, Axes, parse_link_actions
from v2xlab.envs.factory import SplitName
from v2xlab.envs.wrappers.registration import ENV_ID
from v2xlab.envs.wrappers.stepper import RENDER_MODES, Stepper

with require_extra("envs"):
    import gymnasium
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.vector.utils import batch_space

_METADATA = {"render_modes": RENDER_MODES, "render_fps": 10}


class _Adapter:
    """The spaces, and the conversion of actions and infos, that both environments share."""

    def __init__(self, stepper: Stepper, joint: bool | None) -> None:
        sizes, bound = stepper.sizes, stepper.feature_bound
        self._counts = link_count, action_count = sizes.link_count, stepper.scenario.action_count
        can_be_joint = action_count**link_count <= MAX_JOINT_ACTIONS
        if joint and not can_be_joint:
            raise InputError(
                f"joint=True gives {action_count}^{link_count} actions for {link_count} links; the "
                f"limit is {MAX_JOINT_ACTIONS:,}. Use joint=False."
            )
        self._info_per_link = sizes.info_per_link
        self._is_joint = can_be_joint if joint is None else joint
        self.spaces: tuple[Any, Any, Any] = (
            spaces.Discrete(action_count**link_count)
            if self._is_joint
            else spaces.MultiDiscrete([action_count] * link_count),
            spaces.Box(-bound, bound, (link_count * sizes.feature_count,), np.float32),
            spaces.Box(-bound, bound, (sizes.state_size,), np.float32),
        )
        """The spaces of the action, the observation and the state."""

    def parse_actions(self, actions: Any, batch: Axes) -> NDArray:
        return parse_link_actions(actions, batch, *self._counts, self._is_joint, "Actions")

    def build_info(self, results: NDArray) -> dict[str, NDArray]:
        """`results` is `[row, link, drop]`, or `[row, link]` for one drop."""
        rows = zip(self._info_per_link.items(), results[2:], strict=False)
        info = {name: (x.T if is_per_link else x[0]).copy() for (name, is_per_link), x in rows}
        return info | {"active": results[0].T > 0}


class StationEnv(gymnasium.Env):
    """The environment that `gymnasium_env` returns."""

    metadata = _METADATA

    def __init__(
        self,
        scenario: ScenarioSource = DEFAULT_SCENARIO,
        *,
        overrides: Overrides = None,
        split: SplitName = "train",
        joint: bool | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.scenario, self.render_mode = load_scenario(scenario, overrides), render_mode
        self._stepper = Stepper(self.scenario, split, 1, render_mode)
        self._adapter = _Adapter(self._stepper, joint)
        self.action_space, self.observation_space, self.state_space = self._adapter.spaces

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        """Start the next episode, or the first of `seed`. Return the observation and the info."""
        observation, results = self._stepper.reset(seed)
        super().reset(seed=None if seed is None else int(seed))
        return observation.ravel(), self._adapter.build_info(results[..., 0])

    def step(self, action: Any) -> tuple[NDArray, float, bool, bool, dict]:
        """Return the observation, the team reward, termination, truncation and the info."""
        observation, results = self._stepper.step(self._adapter.parse_actions(action, {})[None])
        reward, info = results.item(1, 0, 0), self._adapter.build_info(results[..., 0])
        return observation.ravel(), reward, *self._stepper.get_done_flags(), info

    def state(self) -> NDArray:
        """Return the global state for a centralised critic, `[value]`."""
        return self._stepper.global_state()[0]

    def render(self) -> Any:
        """Return an RGB image `[height, width, 3]`, text or None, as `render_mode` selects."""
        frames = self._stepper.render()
        return frames and frames[0]


class StationVectorEnv(VectorEnv):
    """A vector of `gymnasium_env` environments that one compiled call steps together.

    All their episodes end in the same step.

    Args:
        scenario: A preset's name, a TOML file or a `Scenario`.
        num_envs: The number of sub-environments, each with its own drop. Under broadcast it is 1.
        overrides: Settings to change, by dotted key.
        split: `train`, `validation` or `test`. With `test`, the drops are those of `evaluate`.
        joint: As for `gymnasium_env`.
        autoreset_mode: `NextStep`, `SameStep` or `Disabled`, as Gymnasium defines them.
        render_mode: `rgb_array`, `ansi` or None.
    """

    def __init__(
        self,
        scenario: ScenarioSource = DEFAULT_SCENARIO,
        num_envs: int = 1,
        *,
        overrides: Overrides = None,
        split: SplitName = "train",
        joint: bool | None = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        self.scenario, self.render_mode = load_scenario(scenario, overrides), render_mode
        self.num_envs, self.autoreset_mode = num_envs, AutoresetMode(autoreset_mode)
        self.metadata = _METADATA | {"autoreset_mode": self.autoreset_mode}
        self._stepper = Stepper(self.scenario, split, num_envs, render_mode)
        self._adapter, self._resets_next = _Adapter(self._stepper, joint), False
        single = self._adapter.spaces
        self.single_action_space, self.single_observation_space, self.single_state_space = single
        self.action_space, self.observation_space = (batch_space(x, num_envs) for x in single[:2])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        """Reset all sub-environments. Return the observations `[env, feature]` and the info."""
        if not np.all((options or {}).get("reset_mask", True)):
            raise InputError("Sub-environments advance together, so reset_mask must select all.")
        observation, results = self._stepper.reset(seed)
        super().reset(seed=None if seed is None else int(seed))
        self._resets_next, info = False, self._add_masks(self._adapter.build_info(results))
        return observation.reshape(self.num_envs, -1), info

    def step(self, actions: Any) -> tuple[NDArray, NDArray, NDArray, NDArray, dict]:
        """Return the observations, team rewards, terminations, truncations and the info."""
        stepper, count = self._stepper, self.num_envs
        if self._resets_next:
            observation, info = self.reset()
            return observation, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool), info
        observation, results = stepper.step(self._adapter.parse_actions(actions, {"env": count}))
        observation, flags = observation.reshape(count, -1), stepper.get_done_flags()
        info = self._add_masks(self._adapter.build_info(results))
        self._resets_next = any(flags) and self.autoreset_mode is AutoresetMode.NEXT_STEP
        if any(flags) and self.autoreset_mode is AutoresetMode.SAME_STEP:
            final = {"final_obs": np.fromiter(observation, object, count), "final_info": info}
            observation, info = self.reset()
            info |= self._add_masks(final)
        terminated, truncated = np.full(count, flags[0]), np.full(count, flags[1])
        return observation, results[1, 0].astype(float), terminated, truncated, info

    def state(self) -> NDArray:
        """Return the global states for a centralised critic, `[env, value]`."""
        return self._stepper.global_state()

    def render(self) -> Any:
        """Return a tuple with one frame for each sub-environment, or None."""
        frames = self._stepper.render()
        return frames and tuple(frames)

    def _add_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        """Gymnasium pairs each entry with a mask of the sub-environments that have it."""
        return info | {f"_{name}": np.ones(self.num_envs, bool) for name in info}


gymnasium_vector_env = StationVectorEnv


def gymnasium_env(scenario: ScenarioSource = DEFAULT_SCENARIO, **options: Any) -> gymnasium.Env:
    """Return a Gymnasium environment in which one agent decides for all links.

    The observation is the concatenation of all links' features, and the reward is the team reward.
    The environment has a spec, from which `gymnasium.make` can construct it again.

    Args:
        scenario: A preset's name, a TOML file or a `Scenario`.
        **options: `overrides`, `split` and `render_mode`, as for `pettingzoo_env`, and `joint`.
            With `joint=True` the action is `Discrete`, with one digit for each link and link 0's
            highest. With `joint=False` it is `MultiDiscrete`. By default it is joint if there are
            at most 65,536 combinations.
    """
    return gymnasium.make(ENV_ID, scenario=scenario, disable_env_checker=True, **options).unwrapped
