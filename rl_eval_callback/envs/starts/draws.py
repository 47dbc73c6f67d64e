"""Notice whether the steps of single envs draw from the global generators, whenever they first do."""

from rl_eval_callback.support.global_draws import GlobalDraws


class StepDraws:
    """Watches the steps of a batch, for one try at an evaluation.

    Reading the generators at each step is slow. So they are read only around stretches of steps, unless the policy
    or another thread draws in between. A policy that samples shows after the first step, which spares a second try.
    """

    def __init__(self, each_step: bool) -> None:
        self._each_step, self._steps = each_step, 0
        self._in_steps, self._after_first, self._in_stretches = GlobalDraws(()), GlobalDraws(()), GlobalDraws(())

    @property
    def by_the_env(self) -> bool:
        return self._in_steps.were_made

    @property
    def by_anyone(self) -> bool:
        """Whether there was a draw that may or may not be the env's."""
        return self._in_stretches.were_made

    def before_step(self) -> None:
        self._steps += 1
        if self._steps == 2:
            self._after_first.pause()
            self._each_step |= self._after_first.were_made
        (self._in_steps if self._each_step or self._steps == 1 else self._in_stretches).resume()

    def after_step(self) -> None:
        self._in_steps.pause()
        if self._steps == 1:
            self._after_first.resume()

    def pause(self) -> None:
        """Call it when an episode ends, since resets and checks may follow. Those seed the generators."""
        self._in_stretches.pause()
