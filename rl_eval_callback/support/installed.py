"""Whether a file came with an installed package, wherever the installer put it."""

import csv
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


@cache
def is_installed(file: str) -> bool:
    """Whether the file lies in a folder for packages, of any environment, or an installer's record lists it.

    `pip install --target` may fill any folder, even the user's project, so there only the records tell. An editable
    install leaves the source unlisted.
    """
    path = Path(os.path.abspath(file))
    if not _PACKAGE_FOLDERS.isdisjoint(path.parts):
        return True
    return any(path.relative_to(folder).as_posix() in _recorded_in(folder) for folder in path.parents)


@cache
def _recorded_in(folder: Path) -> frozenset[str]:
    """The files that were installed into this folder, relative to it."""
    files: set[str] = set()
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info"):
                files.update(_listed(folder / name / "RECORD"))
            elif name.endswith(".egg-info"):  # What pip wrote before it built a wheel of everything.
                files.update(each.removeprefix("../") for each in _listed(folder / name / "installed-files.txt"))
    return frozenset(files)


def _listed(record: Path) -> list[str]:
    with suppress(OSError, csv.Error), record.open(encoding="utf-8", errors="replace", newline="") as lines:
        return [row[0].replace("\\", "/") for row in csv.reader(lines) if row]
    return []
