"""The line that tells the user what was compared with training, and what was not."""

from collections.abc import Collection, Mapping, Sequence

_CHECKS = {"observations": "acts_as_training", "actions": "loop_actions", "env": "training_task"}


def what_was_compared(reasons: Mapping[str, str | None], skipped: Collection[str], meant: Sequence[str]) -> str:
    """`reasons` has, for each part, why it could not be compared; or None if it was."""
    by_reason: dict[str | None, list[str]] = {}
    for part, reason in reasons.items():
        by_reason.setdefault("`skip_checks` says so" if _CHECKS[part] in skipped else reason, []).append(part)
    sentences = [f"Compared with training: {', '.join(by_reason.pop(None, ['nothing']))}."]
    sentences += [f"Not compared: {', '.join(parts)}, since {reason}." for reason, parts in by_reason.items()]
    if meant:
        sentences.append(f"Assumed to be on purpose: {'; '.join(meant)}.")
    return " ".join(sentences)
