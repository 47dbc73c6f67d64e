"""Imports point one way, in the order of the table in the docs."""

import ast
import re

from tests.processes import ROOT, run_script

PACKAGE = ROOT / "rl_eval_callback"
PAGE = (ROOT / "docs/architecture.md").read_text()
MERELY_RECOGNISED = {"stable_baselines3", "sb3_contrib", "torchrl", "envpool", "mani_skill", "rsl_rl", "ale_py"}


def serves_annotations(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imports(path):
    """Those that run: one that only serves annotations may point either way."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if not serves_annotations(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_part_imports_only_those_before_it():
    table = PAGE.partition("## Layers")[2].partition("## ")[0]
    order = [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    backwards = [
        (path.name, imported[1])
        for path in PACKAGE.rglob("*.py")
        if not (part := path.relative_to(PACKAGE).parts[0].removesuffix(".py")).startswith("__")
        for imported in imports(path)
        if imported[0] == PACKAGE.name and order.index(imported[1]) > order.index(part)
    ]
    assert not backwards


def test_each_file_in_the_walk_through_an_evaluation_exists():
    files = re.findall(r"`([\w/]+\.py)`", PAGE.partition("## ")[0])
    assert "rollout/loop.py" in files
    assert [file for file in files if not (PACKAGE / file).is_file()] == []


def test_the_core_stands_alone():
    core = ("settings", "envs", "policies", "normalizers", "rollout", "support")
    files = [path for part in core for path in (PACKAGE / part).rglob("*.py")]
    # In the text, so that an import inside a function, for a type checker or by a name in a string counts too.
    named = {part for path in files for part in re.findall(rf"\b{PACKAGE.name}(?:\.| import )(\w+)", path.read_text())}
    assert named == {*core, "actor", "errors", "results"}
    assert not {imported[0] for path in files for imported in imports(path)} & {
        "lightning",
        "pytorch_lightning",
        "wandb",
    }


def test_the_folders_of_the_tests_mirror_the_package():
    package, tests = (
        {path.parent.name for path in folder.glob("*/__init__.py")} for folder in (PACKAGE, ROOT / "tests")
    )
    assert tests - package == {"ecosystem", "examples", "lerobot", "mjlab"}


def test_libraries_that_we_merely_recognise_are_never_imported():
    assert not {imported[0] for path in PACKAGE.rglob("*.py") for imported in imports(path)} & MERELY_RECOGNISED


def test_evaluating_does_not_import_lightning():
    script = """
        import sys, torch, rl_eval_callback
        rl_eval_callback.evaluate(torch.nn.Linear(4, 2), "CartPole-v1")
        print({"lightning", "pytorch_lightning", "wandb", "tensordict"} & sys.modules.keys())
    """
    assert run_script(script).stdout.strip() == "set()"
