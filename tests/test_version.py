import tomllib

import rl_eval_callback
from tests.processes import ROOT, run_script


def test_the_version_is_read_without_importing_torch():
    script = "import sys, rl_eval_callback; print(rl_eval_callback.__version__, 'torch' in sys.modules)"
    assert run_script(script).stdout.split() == [rl_eval_callback.__version__, "False"]


def test_the_build_takes_the_version_from_the_package():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "version" in config["project"]["dynamic"]
    assert (ROOT / config["tool"]["hatch"]["version"]["path"]).samefile(rl_eval_callback.__file__)
