import re
import sys
import tomllib

from tests.processes import ROOT
from tests.test_architecture import PACKAGE, imports


def test_what_we_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group]
    declared = {
        re.match(r"[\w-]+", each)[0].removesuffix("-core").replace("-", "_")
        for each in project["dependencies"] + extras
    }
    imported = {name for path in PACKAGE.rglob("*.py") for name, *_ in imports(path)}
    # `annotationlib` is in the standard library from Python 3.14.
    assert imported - sys.stdlib_module_names - declared - {"annotationlib"} == {PACKAGE.name}
