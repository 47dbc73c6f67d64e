"""Keep code that we only guess to be harmless away from training's envs, which every copy shares."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.agent_copy import AgentCopy
from rl_eval_callback.support.calls import hearing_calls

_DISTURBS = re.compile(r"(async_)?(reset|step|seed|close|send|set)(_(async|wait|attr|wrapper_attr|seed|state|task))?")


class _ReachedAnEnv(BaseException):
    """Stops a call that would disturb an env. It is no `Exception`, so the user's handlers let it through."""


@contextmanager
def envs_blocked(copy: AgentCopy, caller: str) -> Iterator[None]:
    """Raise `EvalError` before this thread can reset, step or otherwise disturb an env that the policy holds."""
    paths = {id(layer): path for path, env in copy.structure.envs for layer in all_layers(env)}

    def stop_at_an_env(frame: FrameType) -> None:
        code = frame.f_code
        is_method = code.co_argcount and _DISTURBS.fullmatch(code.co_name)
        if is_method and (path := paths.get(id(frame.f_locals.get(code.co_varnames[0])))) is not None:
            raise _ReachedAnEnv(path)

    try:
        with hearing_calls(stop_at_an_env) if paths else nullcontext():
            yield
    except _ReachedAnEnv as reached:
        raise EvalError(f"{caller} resets or steps the env in `{reached}`, which is training's") from None
