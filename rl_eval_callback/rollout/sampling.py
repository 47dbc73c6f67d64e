"""Play a sampling policy with each episode's own noise, or find that the evaluation has to be played in rounds."""

from contextlib import ExitStack

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, EnvBatch
from rl_eval_callback.policies.noise.learning import probe_episode_noise
from rl_eval_callback.policies.noise.serving import replaced
from rl_eval_callback.policies.plan import Plan
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.policies.windows import Act
from rl_eval_callback.rollout.jobs import Noise
from rl_eval_callback.support.generators import generator_fingerprint


class OtherNoise(BaseException):
    """Raised when the job expects the wrong kind of noise. All workers and ranks must start over, so it is reported."""

    def __init__(self, noise: Noise) -> None:
        self.noise = noise


def may_part_rows(envs: EnvBatch) -> bool:
    """Whether rows may play their episodes independently. Otherwise they end together, or cannot start over."""
    return envs.independent and envs.can_build


def with_episode_noise(evidence: Evidence, expected: Noise | None, stack: ExitStack) -> Trials:
    """Give each episode its own noise, if the policy allows. `expected` is None if it plays in rounds anyway."""
    trials, apart = evidence.trials, evidence.apart
    if expected is Noise.ONLY_BY_ROUND:
        return trials
    with ExitStack() as own:
        own.enter_context(replaced)
        noise = (apart and apart.noise) or probe_episode_noise(trials)
        if expected is (Noise.BY_EPISODE if noise is None else Noise.BY_ROUND):
            raise OtherNoise(Noise.ONLY_BY_ROUND if noise is None else Noise.BY_EPISODE)
        if noise is None:
            return trials
        stack.enter_context(own.pop_all())
    return trials.revised(trials.first, noise=noise)


def served(act: Act, plan: Plan) -> Act:
    """Act with the plan's episode noise, if it has any."""
    if (noise := plan.noise) is None:
        return act

    def serving(step: Step) -> Actions:
        with noise:
            return act(step)

    return serving


def without_other_draws(act: Act, plan: Plan) -> Act:
    """Act, and raise `OtherNoise` if the policy makes a draw that the trials did not show and that we cannot serve."""
    generators = plan.copy.generators

    def watched(step: Step) -> Actions:
        before = generator_fingerprint(generators)
        actions = act(step)
        if before != generator_fingerprint(generators):
            raise OtherNoise(Noise.ONLY_BY_ROUND)
        return actions

    return watched
