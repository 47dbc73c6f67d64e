"""Make a rebuilt module the one that a checkpoint scored, or say why it is not.

`rl-eval`, `trainer.validate`, `trainer.test` and `restore_policy` all go through `rebuild`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rl_eval_callback.checkpoints import stored_sample, stored_settings
from rl_eval_callback.checkpoints.data.measuring import LIMIT
from rl_eval_callback.checkpoints.formats import CALLED, State
from rl_eval_callback.checkpoints.learned.capturing import Entry
from rl_eval_callback.checkpoints.learned.finding import data_of
from rl_eval_callback.checkpoints.learned.given import given_otherwise
from rl_eval_callback.checkpoints.learned.restoring import LeftOut, put_back
from rl_eval_callback.checkpoints.learned.target import PARTS, Part, Target
from rl_eval_callback.checks import same_as_scored
from rl_eval_callback.checks.same_as_scored import NAME
from rl_eval_callback.errors import Checks, blamed_on
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.memory_names import MemoryName
from rl_eval_callback.rollout.checkpoint_sample import Opening

_OF_THE_ENV = ("env", "env_kwargs", "tasks", "reset_options")


def rebuild(state: State, target: Target, agent: Callable[[], Agent], checks: Checks) -> None:
    """Put back what the policy and the normalizer had learned, and compare the `agent` with the stored sample."""
    left_out, is_another = LeftOut.nothing(), is_another_policy(state, target)
    for part in PARTS:
        if part == "policy" or (target.normalizer is not None and entries_of(state, part)):
            left_out.add(put_back(target, part, entries_of(state, part), memory_in(state)))
    if left_out.unplaced:
        if is_another and all(path not in entries_of(state, "normalizer") for path in left_out.unplaced):
            checks.note(f"The checkpoint holds {names(left_out.unplaced)}, which this policy does not read.")
        else:
            _refuse_or_tell(checks, _no_place_for(left_out.unplaced))
    if left_out.hparams:
        _refuse_or_tell(checks, _other_hparams(left_out.hparams))
    is_asked = state["sample"] is not None and not is_another and checks.wants(NAME)
    if is_asked and (message := other_answers(state, agent, left_out)):
        checks.note(message) if _replaced(state, target) else checks.fail(NAME, message)
    elif left_out.too_large and is_asked:
        checks.note(f"{_too_large(left_out.too_large)} The stored observations get the same answers without it.")
    elif left_out.too_large:
        _refuse_or_tell(checks, _too_large(left_out.too_large))
    elif left_out.made_by_a_call and not is_asked:
        checks.note(f"{names(left_out.made_by_a_call)} is not put back, since the policy makes that object as it runs.")
    if state["sample"] is None and not is_another and checks.wants(NAME) and (paths := _given_otherwise(state, target)):
        checks.note(
            f"The policy reads {names(paths)}, which had another value in training, so it may not act as it did. Build "
            "it as training did, and keep such a value in `self.save_hyperparameters()` or in a buffer."
        )


def _given_otherwise(state: State, target: Target) -> list[str]:
    """The data that the checkpoint does not store, and that the rebuilt policy or normalizer has otherwise."""
    given = state.get("given")
    return given_otherwise(given, [data_of(target, part, memory_in(state)) for part in PARTS]) if given else []


def other_answers(state: State, agent: Callable[[], Agent], left_out: LeftOut) -> str | None:
    """A message, if the agent does not answer as the stored sample says."""
    with blamed_on("Reading the checkpoint's sample"):
        sample = stored_sample.read(state["sample"])
    if (difference := same_as_scored.difference(sample, agent())) is None:
        return None
    cause = what_is_left(left_out._replace(unplaced=left_out.unplaced | left_out.made_by_a_call)) or (
        "Its code or its weights have changed, or it lacks a constructor argument, a value that was set before `fit`, "
        "or something that is no data, such as the Trainer's step. Build it as training did, and keep such a value in "
        "`self.save_hyperparameters()` or in a buffer."
    )
    return f"The rebuilt policy {difference}. {cause}"


def what_is_left(left_out: LeftOut) -> str | None:
    """A message on the entries that were not put back, if there are any that matter."""
    if left_out.unplaced:
        return _no_place_for(left_out.unplaced)
    if left_out.hparams:
        return _other_hparams(left_out.hparams)
    return _too_large(left_out.too_large) if left_out.too_large else None


def is_another_policy(state: State, target: Target) -> bool:
    """Whether the user has chosen another policy or normalizer. Naming one that could not be stored does not count."""
    return any(not stored_settings.is_unnamed(state["settings"], part) for part in _replaced(state, target))


def expected_opening(state: State, settings: Mapping[str, Any]) -> Opening | None:
    """How the first episode began; None if these settings, in their stored form, ask for another env."""
    stored = state["settings"]
    differing = [name for name in _OF_THE_ENV if not stored_settings.are_same(name, stored.get(name), settings[name])]
    is_same = all(stored_settings.is_unnamed(state["settings"], name) for name in differing)
    with blamed_on("Reading the checkpoint's sample"):
        return stored_sample.read_opening(state["opening"]) if is_same and NAME not in settings["skip_checks"] else None


def entries_of(state: State, part: Part) -> Mapping[str, Entry]:
    if part == "policy":
        return state["policy_arrays"]  # type: ignore[no-any-return]
    normalizer = state["normalizer"]
    return normalizer["values"] if normalizer is not None and normalizer["kind"] == CALLED else {}


def memory_in(state: State) -> set[MemoryName]:
    return {(owner, name) for owner, name in state["memory"]}


def _no_place_for(paths: Iterable[str]) -> str:
    return (
        f"The checkpoint holds {names(paths)}, which the rebuilt module lacks. Make it, or the object that "
        "holds it, in the constructor, under that name; it may be blank there."
    )


def names(paths: Iterable[str]) -> str:
    quoted = [f"`{path}`" for path in paths]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if len(quoted) > 3 else "")


def _other_hparams(paths: Iterable[str]) -> str:
    return (
        f"Training changed {names(paths)}, which the policy reads, and this module has another value. We never write "
        "to hparams: build the module with `load_from_checkpoint`, or keep that value in an attribute."
    )


def _too_large(paths: Iterable[str]) -> str:
    return (
        f"Training changed {names(paths)}, which is over the {LIMIT >> 20} MiB that we store. Make it a buffer, or "
        "save and load it in the module's `on_save_checkpoint` and `on_load_checkpoint`."
    )


def _refuse_or_tell(checks: Checks, message: str) -> None:
    """Refuse, or leave a note if the check is skipped, so that nothing is left out in silence."""
    checks.fail(NAME, message) if checks.wants(NAME) else checks.note(message)


def _replaced(state: State, target: Target) -> list[Part]:
    return [part for part in PARTS if _is_replaced(state, part, getattr(target, part))]


def _is_replaced(state: State, part: Part, selector: Any) -> bool:
    """Whether the selector differs from the stored one. Leaving it out does not count, since it may be forgotten."""
    written = stored_settings.written(part, selector)
    if selector is None or not stored_settings.is_builtin(written):
        return selector is not None and not stored_settings.is_unnamed(state["settings"], part)
    return not stored_settings.are_same(part, state["settings"].get(part), written)
