"""Break each guarantee in a copy of the source, one way at a time, and check that a test notices."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.processes import ROOT

# Guarantee, file, the code, what it becomes, and the tests that must notice.
MUTANTS = [
    (1, "envs/individual.py", "start(row, first_seed + index,", "start(row, first_seed + row,", "episodes"),
    (1, "envs/lockstep.py", "seed = self._settings.seed + episodes[0]", "seed = self._settings.seed", "episodes"),
    (2, "envs/gymnasium_batch.py", '"auto_reset", False', '"auto_reset", True', "episodes"),
    (2, "envs/gymnasium_batch.py", '== "Disabled"', '!= "NextStep"', "episodes"),
    (3, "envs/lockstep.py", "xp.where(playing, arrays", "xp.where(playing | True, arrays", "episodes"),
    (3, "envs/columns.py", '"final_info" not in info', "True", "episodes"),
    (4, "settings.py", "max(env_limit or 0, FALLBACK_STEP_CAP)", "40_000", "episodes"),
    (4, "envs/lockstep.py", "capped = self._clock >= self._cap", "capped = False", "episodes"),
    (5, "isolation/__init__.py", "torch.set_num_threads(1)", "pass", "isolation"),
    (5, "envs/seats.py", "if not recording.repeats_on(self._seat(row)):", "if False:", "episodes"),
    (5, "player.py", "rows.independent and self._settings.deterministic", "rows.independent", "workers -k rounds"),
    (6, "policies/pipeline.py", "if self.pins.pinned:", "if False:", "normalizers"),
    (6, "policies/choosing.py", "if not _normalizes_itself(pipeline, observations, mask):", "if True:", "normalizers"),
    (6, "normalizers/moments.py", '["update_running_mean"] = False', '["update_running_mean"] = True', "normalizers"),
    (6, "envs/raw_reward.py", "return chain[depth] if depth else None", "return None", "raw_reward"),
    (7, "isolation/__init__.py", "stack.enter_context(kept_generators(reach.generators))", "pass", "isolation"),
    (7, "isolation/__init__.py", "stack.callback(SavedState(reach).restore)", "pass", "isolation"),
    (
        7,
        "isolation/__init__.py",
        "        _set_modes(modes)",
        "        _set_modes(dict.fromkeys(modes, True))",
        "isolation",
    ),
    (
        8,
        "lightning/monitors.py",
        "for saver in self.savers:\n            stack",
        "for saver in ():\n            stack",
        "monitors",
    ),
    (8, "lightning/backlog.py", "staged = background and", "staged = False and", "monitors -k top_k"),
    (9, "policies/vetting.py", "if draws and deterministic:", "if False:", "outputs"),
    (9, "player.py", "if not lent and learns_its_own(env):", "if False:", "normalizers"),
    (10, "lightning/publisher.py", "if self.result is None:", "if True:", "callback -k bad_evaluation"),
    (10, "lightning/publisher.py", "FAILURES_IN_A_ROW = 3", "FAILURES_IN_A_ROW = 4", "callback -k released"),
]
TESTS_FAILED = 1


def is_noticed(file, code, broken, tests):
    with TemporaryDirectory() as folder:
        for name in ("rl_eval_callback", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "rl_eval_callback", file)
        source = path.read_text()
        assert source.count(code) == 1, f"{file} no longer has {code!r} exactly once"
        path.write_text(source.replace(code, broken))
        name, *options = tests.split()
        command = [sys.executable, "-m", "pytest", "-x", f"tests/test_{name}.py", *options]
        return subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode == TESTS_FAILED


if __name__ == "__main__":
    missed = 0
    for guarantee, *mutant in MUTANTS:
        noticed = is_noticed(*mutant)
        missed += not noticed
        print(f"Guarantee {guarantee:2}, {mutant[0]}: {'noticed' if noticed else 'MISSED ' + mutant[1]}", flush=True)
    sys.exit(missed)
