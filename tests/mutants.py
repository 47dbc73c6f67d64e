"""Break each guarantee in a copy of the source, one way at a time, and check that a test notices.

Arguments choose the mutants by their file, as in `python -m tests.mutants policies/copying checks/row_mixing`.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tests.processes import ROOT


class Mutant(NamedTuple):
    guarantee: int
    """Its number in docs/guarantees.md."""
    file: str
    anchor: str
    """Code that the file holds exactly once."""
    broken: str
    tests: str
    """The file that must notice, without `test_`, and options for pytest."""


MUTANTS = [
    Mutant(*each)
    for each in [
        (1, "envs/singles.py", "starter.start(row, index)", "starter.start(row, row)", "episodes"),
        (1, "envs/batched.py", "starter.start(0, number)", "starter.start(0, 0)", "episodes"),
        (2, "envs/vector.py", '"auto_reset", False', '"auto_reset", True', "episodes"),
        (2, "envs/vector.py", '== "Disabled"', '!= "NextStep"', "episodes"),
        (3, "envs/batched.py", " if row in step.playing}", "}", "stop_on_success"),
        (3, "envs/info.py", "(of_finished := final_info(info)) is None", "True", "episodes"),
        (3, "rollout/observers.py", "clear(self._returns, rows)", "pass", "episodes"),
        (4, "settings/__init__.py", "max(env_limit or 0, FALLBACK_STEP_CAP)", "40_000", "episodes"),
        (4, "rollout/loop.py", "left[row] <= 0", "left[row] < 0", "episodes"),
        (5, "policies/isolation.py", "torch.set_num_threads(1)", "pass", "isolation"),
        (4, "checks/cap.py", "own.max_episode_steps is None", "False", "cap"),
        (5, "envs/replay.py", "return self._play(copy, steps) == self.expected(steps)[1:]", "return True", "leftovers"),
        (5, "envs/leftovers.py", "return new.changes(self._varying, self._shared)", "return set()", "leftovers"),
        (5, "envs/starts/audit.py", "if draws.by_anyone:", "if False:", "entangled_episodes"),
        (5, "envs/starts/probe.py", "if not (turns := resets.turns()):", "if True:", "sequences"),
        (5, "envs/starts/audit.py", "sorted(positions - self._harmless)", "()", "sequences"),
        (5, "envs/starts/witness.py", "if differs else None", "if False else None", "witness"),
        (5, "envs/starts/witness.py", "(name := self.inputs.changed()) is not None", "False", "witness"),
        (5, "rollout/jobs.py", "if whole_rounds:", "if False:", "workers -k rounds"),
        (6, "policies/plan.py", "if self.pinned:", "if False:", "names"),
        (6, "policies/normalizing.py", "if not shared and", "if True or", "normalizers"),
        (6, "checks/memory.py", "if evidence.moved_statistics:", "if False:", "normalizers"),
        (6, "envs/reward.py", "for depth in self._reshapers:", "for depth in ():", "raw_reward"),
        (7, "support/generators.py", "_set_state(generator, state)", "pass", "isolation"),
        (7, "policies/isolation.py", "self.callback(_set_flags, self._switched_off, True)", "pass", "isolation"),
        (7, "policies/isolation.py", "_set_flags(training, False)", "pass", "isolation"),
        # The private copy.
        (7, "policies/copying/copier.py", "return self._copy_container(value)", "return value", "private_copy"),
        (7, "policies/copying/copier.py", "return self._copy_array(value)", "return value", "private_copy"),
        (7, "policies/copying/copier.py", "copy_iterator(value, self._copy)", "value", "private_copy"),
        (7, "policies/copying/modules.py", "state | LOGGING_METHODS if", "state if", "training_untouched"),
        (7, "policies/copying/tensors.py", "own = tensor.untyped_storage().clone()", "return", "private_copy"),
        (
            7,
            "policies/copying/sealed.py",
            "if is_users(function.__globals__",
            "if not (function.__globals__",
            "globals",
        ),
        (7, "policies/copying/private_copy.py", "return is_live and", "return False and", "globals"),
        (7, "policies/copying/private_copy.py", "module.train(False)", "pass", "private_copy"),
        (7, "policies/tracing.py", "self._before_write(target)", "pass", "private_copy"),
        (7, "policies/resetting.py", "with envs_blocked(self.copy, self.name):", "if True:", "memory"),
        (8, "lightning/monitors.py", "private.switch_off_ranking(saver, stack)", "pass", "monitors"),
        (8, "lightning/monitors.py", "if self._staged is None else", "if True else", "monitors -k top_k"),
        (5, "rollout/loop.py", "envs.seed + envs.identify(position)[1]", "row", "episode_noise -k same_for_any"),
        (
            5,
            "rollout/sampling.py",
            "if before != generator_fingerprint",
            "if False and generator_fingerprint",
            "episode_noise -k late",
        ),
        (
            8,
            "checkpoints/rebuilding.py",
            "if is_asked and (message",
            "if False and (message",
            "same_as_scored -k dropped",
        ),
        (
            8,
            "checkpoints/rebuilding.py",
            "if left_out.unplaced:\n        if",
            "if False:\n        if",
            "learned_data -k place",
        ),
        (8, "checkpoints/checkpoint_files.py", "if damaged is not None:", "if False:", "same_as_scored -k damaged"),
        (8, "checkpoints/learned/restoring.py", "del self._entries[path]", "pass", "resuming -k own_hook"),
        # A blank memory at each episode's start.
        (9, "rollout/planned_actor.py", "self._plan.reset()", "pass", "memory"),
        (9, "rollout/loop.py", "not actor.in_rounds", "True", "memory"),
        (9, "policies/convention.py", "self._actor.reset()", "pass", "actor"),
        (9, "policies/resetting.py", "self.needed.add(key)", "pass", "resets"),
        # The checks of the policy.
        (9, "checks/memory.py", "if evidence.memory is None:", "if True:", "memory_anywhere"),
        (9, "rollout/late_memory.py", "if agree(blank, actions):", "if True:", "memory"),
        (
            9,
            "checks/sampling.py",
            "if not (trials.plan.draws and trials.plan.reader.deterministic):",
            "if True:",
            "outputs",
        ),
        (9, "checks/row_mixing.py", "return mixes", "return False", "policy_checks"),
        (9, "checks/two_ways.py", "if evidence.rival is None:", "if True:", "policy_checks"),
        (9, "checks/finite.py", "if hides_nan(trials.first.own_choices)", "if False", "policy_checks"),
        (9, "checks/finite.py", "return hides_nan(trace.choices)", "return False", "policy_checks"),
        (9, "policies/parameters.py", "return optional_mask and", "return False and", "names"),
        (9, "checks/env_statistics.py", "learns_its_own(env)", "False", "normalizers"),
        # The comparison with training.
        (9, "checks/same_action.py", "self._mismatches += 1", "pass", "same_action -k lacks"),
        (9, "checks/same_action.py", "< ours.last_layers:", "!= ours.last_layers:", "exploration_without_draws"),
        (9, "checks/acts_as_training.py", "if call.follows_a_draw:", "if False:", "observation_noise -k scored"),
        (9, "checks/added_noise.py", "if median else steps", "if False else steps", "observation_noise -k real_env"),
        (6, "checks/of_envs.py", 'if checks.wants("env_statistics"):', "if False:", "normalized_twice"),
        (9, "checks/same_env.py", "if _matters(each, partial(replay, env, seed))", "if True", "same_env"),
        (5, "rollout/loop.py", "actor.acts_alike_in_any_row and ", "", "batching -k own_row"),
        (1, "rollout/loop.py", " and envs.rows_are_alike", "", "batching -k vector_env"),
        (
            5,
            "rollout/speed/batching.py",
            "not self._find_tails(step).allow(self._rows, *split)",
            "False",
            "batching -k tail",
        ),
        (9, "policies/scratch.py", "place.write(hidden)", "pass", "scratch"),
        (
            7,
            "checks/recording/between_layers.py",
            "and is_layer(module):",
            "and isinstance(module, nn.Linear):",
            "same_action -k bits",
        ),
        (10, "lightning/publisher.py", "if self.result is None:", "if True:", "callback -k bad_evaluation"),
        (10, "lightning/publisher.py", "FAILURES_IN_A_ROW = 3", "FAILURES_IN_A_ROW = 4", "callback -k released"),
    ]
]
PASSED, FAILED = 0, 1


def stale_anchors(mutants):
    for mutant in mutants:
        path = ROOT / "rl_eval_callback" / mutant.file
        count = path.read_text().count(mutant.anchor) if path.exists() else 0
        if count != 1:
            yield f"Stale anchor: {mutant.file} holds {mutant.anchor!r} {count} times, and not once."


def run_tests(tests, mutant=None):
    """Pytest's exit status, on a copy of the source."""
    with TemporaryDirectory() as folder:
        for name in ("rl_eval_callback", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if mutant is not None:
            path = Path(folder, "rl_eval_callback", mutant.file)
            path.write_text(path.read_text().replace(mutant.anchor, mutant.broken))
        name, *options = tests.split()
        (file,) = (path for path in Path(folder).glob(f"tests/*/test_{name}.py") if path.parent.name != "ecosystem")
        command = [sys.executable, "-m", "pytest", "-x", str(file), *options]
        return subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode


def main(files):
    mutants = [mutant for mutant in MUTANTS if mutant.file.startswith(tuple(files) or "")]
    if stale := list(stale_anchors(mutants)):
        sys.exit("\n".join(stale))
    # A test that fails anyway would seem to notice every break.
    for tests in dict.fromkeys(mutant.tests for mutant in mutants):
        if run_tests(tests) != PASSED:
            sys.exit(f"The tests {tests!r} do not pass on the unbroken source.")
    noticed = 0
    for mutant in mutants:
        is_noticed = run_tests(mutant.tests, mutant) == FAILED
        noticed += is_noticed
        verdict = "noticed" if is_noticed else "MISSED"
        print(f"Guarantee {mutant.guarantee:2}: {verdict:7} {mutant.file}: {mutant.anchor}", flush=True)
    print(f"{noticed} of {len(mutants)} breaks were noticed.")
    sys.exit(noticed < len(mutants))


if __name__ == "__main__":
    main(sys.argv[1:])
