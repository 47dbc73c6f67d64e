"""The record: a file with one line of JSON for each score. `docs/record.md` gives the format.

Lines are only ever added, so a crash can spoil one line at most. Reading them needs neither torch nor Lightning.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

import fsspec
import msgspec

from rl_eval_callback.errors import EvalError
from rl_eval_callback.results import Episode

FILE_NAME = "evaluations.jsonl"
VERSION = 1

_CANNOT_APPEND = {"gs", "gcs"}
"""The protocols of Google's storage, which overwrites a file when it is asked to append."""


class Resumed(msgspec.Struct, frozen=True):
    """An earlier fit, and the step of its checkpoint that training went on from."""

    fit: str
    step: int


class Monitored(msgspec.Struct, frozen=True):
    """What a `ModelCheckpoint` ranks by."""

    metric: str
    mode: Literal["max", "min"]


class _Signed(msgspec.Struct):
    """What every version of a line starts with."""

    version: int
    fit: str | None
    """The id of the fit that trained the weights, if that is known."""


class Line(_Signed):
    """One score. Its episodes are most of the file and no report needs them, so reading skips them."""

    resumed: tuple[Resumed, ...]
    """The earlier fits, oldest first. All are named, since a fit may be preempted before it has written a line."""
    prefix: str
    stage: Literal["fit", "validate", "test"]
    step: int
    global_step: int
    time: float
    task: str
    monitored: Monitored | None
    metrics: dict[str, float | None]
    """The metrics by name. JSON has no NaN and no infinity, so those are None."""


_encode = msgspec.json.Encoder(enc_hook=lambda number: number.item()).encode  # The hook is for NumPy's numbers.
_decode = msgspec.json.Decoder(Line, strict=False).decode  # Not strict, since pandas may save a step as 1.0.


def append(url: str, line: Line, episodes: Sequence[Episode]) -> None:
    data = _encode(msgspec.structs.asdict(line) | {"episodes": episodes}) + b"\n"
    files, path = fsspec.url_to_fs(url)
    files.invalidate_cache(path)
    size = files.size(path) if files.exists(path) else 0
    if not size:
        files.makedirs(path.rpartition("/")[0], exist_ok=True)
    elif files.cat_file(path, start=size - 1) != b"\n":  # A crash has cut the last line short.
        data = b"\n" + data
    if size and url.partition("://")[0] in _CANNOT_APPEND:
        files.pipe_file(path, files.cat_file(path) + data)
    else:
        with files.open(path, "ab" if size else "wb") as file:  # Some stores cannot append to a missing file.
            file.write(data)


def read(url: str, tell: Callable[[str], None]) -> list[Line]:
    """Read every line that is whole and ours. `tell` is told of the others, and a file of nothing else is refused."""
    lines: list[Line] = []
    faults: dict[str, list[int]] = {}
    for number, text in _numbered_lines(url):
        try:
            line = _decode(text)
        except msgspec.DecodeError as error:
            _refuse_a_later_version(url, text)
            faults.setdefault(_fault(text, error), []).append(number)
            continue
        if line.version > VERSION:
            _refuse_a_later_version(url, text)
        lines.append(line)
    if not lines:
        reasons = [f"line {numbers[0]} {fault}" for fault, numbers in faults.items()] or ["it is empty"]
        raise EvalError(f"{url} holds no evaluation: {reasons[0]}.")
    for fault, (first, *others) in faults.items():
        tell(f"Line {first} of {url} is passed over, since it {fault}." + f" So are {len(others)} more." * bool(others))
    return lines


def mentions(url: str, fit: str) -> bool:
    """Whether there is a record here that knows this fit."""
    with suppress(EvalError):
        return any(fit in text for _, text in _numbered_lines(url))
    return False


def _numbered_lines(url: str) -> Iterator[tuple[int, str]]:
    files, path = fsspec.url_to_fs(url)
    try:
        with files.open(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from ((number, text) for number, text in enumerate(file, 1) if not text.isspace())
    except OSError as error:
        raise EvalError(f"{url} cannot be read: {error}") from error


def _fault(text: str, error: msgspec.DecodeError) -> str:
    if isinstance(error, msgspec.ValidationError):
        return f"is JSON that RLEvalCallback did not write ({error})"
    return "was cut short, as by a crash or a full disk" if text.startswith("{") else "is not JSON in UTF-8"


def _refuse_a_later_version(url: str, text: str) -> None:
    with suppress(msgspec.DecodeError):
        if (version := msgspec.json.decode(text, type=_Signed).version) > VERSION:
            raise EvalError(
                f"{url} has version {version}, and this release reads up to {VERSION}. Upgrade rl_eval_callback."
            )
