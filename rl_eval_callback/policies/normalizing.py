"""Find out whether the policy applies the named normalizer itself. We must then not apply it again."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.policies.trials import Trials, probe_dependence
from rl_eval_callback.support import trees
from rl_eval_callback.support.calls import hearing_calls
from rl_eval_callback.support.foreign import uncompiled
from rl_eval_callback.support.trees import Array, Tree


def probe_self_normalizing(trials: Trials, normalizer: CalledNormalizer) -> bool:
    """Try whether the policy calls the normalizer, or computes with the same statistics."""
    agent, structure = trials.copy.agent, trials.copy.structure
    shared = [each for each in normalizer.structure.holders if each.contents in structure and each.copies == 1]
    if not shared and normalizer.named not in structure and agent.owner not in normalizer.structure:
        return False
    works = False
    # The policy may need the normalizer's output to run at all.
    with _recording_calls(normalizer) as calls, suppress(Exception):
        works = bool(trials.call_fresh())
    if calls or not works:
        return bool(calls)
    observation = trials.plan.convention.inputs.selected(trials.step.observation)

    def normalized() -> Tree:
        try:
            return trees.copied(normalizer(trees.copied(observation)))
        finally:
            trials.journal.rewind(trials.journal.note_changes())

    def answered() -> Tree:
        return trials.call().actions_and_scores()

    arrays = [each for each in shared if _could_be_statistics(each.contents, observation)]
    for holder in (each for each in arrays if trials.copy.is_live(each.contents)):
        raise EvalError(
            f"The policy and the normalizer both reach `{holder.path}` through a global or a class, so we cannot try "
            "whether the policy applies it. If it does, leave `normalizer` out. If not, keep the statistics in an "
            "attribute of the normalizer."
        )
    try:
        trials.journal.rewind()
        return any(
            probe_dependence(trials.copy, normalized, each.contents)
            and probe_dependence(trials.copy, answered, each.contents)
            for each in arrays
        )
    except Exception:
        return False
    finally:
        trials.journal.rewind()


def _could_be_statistics(array: object, observation: Tree) -> bool:
    if not isinstance(array, trees.ARRAYS) or getattr(array, "requires_grad", False) or not trees.is_float(array):
        return False
    leaves: list[Array] = [leaf for _, leaf in trees.leaves(observation)]
    return 0 < (size_of(array) or 0) <= sum(size_of(leaf) or 0 for leaf in leaves)


@contextmanager
def _recording_calls(normalizer: CalledNormalizer) -> Iterator[list[str]]:
    """Record each call of the normalizer. It takes a tracer, since a plain function cannot always be patched."""
    named, live = normalizer.named, normalizer.live
    names = ("forward", "normalize") if isinstance(named, nn.Module) else ("__call__", "normalize")
    methods = [getattr(live, "func", live), *(getattr(named, name, None) for name in names)]
    targets = [
        (each.__code__, getattr(each, "__self__", None))
        for each in map(uncompiled, methods)
        if hasattr(each, "__code__")
    ]
    calls: list[str] = []

    def on_call(frame: FrameType) -> None:
        for code, owner in targets:
            if frame.f_code is code and (owner is None or any(each is owner for each in frame.f_locals.values())):
                calls.append(code.co_name)

    with hearing_calls(on_call):
        yield calls
