"""What training exchanges with a TorchRL env, in Gymnasium's terms."""

from typing import Any

from rl_eval_callback.integrations.torchrl.envs import space_of
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.trees import Tree


class HeardTorchRLEnv:
    """Makes a TorchRL env with one action and at most one batch axis look like a vector env. It is never stepped."""

    def __init__(self, env: Env) -> None:
        self.env, self.num_envs = env, env.batch_size.numel()
        self._action_key, self._observation_keys = env.action_keys[0], list(env.observation_spec.keys())
        spec = env.full_action_spec[self._action_key]
        self._is_one_hot = type(spec).__name__ == "OneHot"
        self.single_action_space = space_of(spec, spec.shape[len(env.batch_size) :])

    def result(self, tensordict: Any) -> tuple[Any, ...]:
        """Translate what `reset` or `step` has returned."""
        after = tensordict.get("next", None)
        entries = (tensordict if after is None else after).to_dict()
        observations = {key: entries[key] for key in self._observation_keys if key in entries}
        if not self.env.batch_size:
            observations = trees.map_leaves(lambda leaf: leaf[None], observations)
        return (observations, {}) if after is None else (observations, entries.get("reward"), entries.get("done"), {})

    def action(self, tensordict: Any) -> Tree:
        """Translate what `step` is given."""
        action = tensordict.get(self._action_key)
        return action.max(-1).indices if self._is_one_hot else action
