"""`rl-eval-dashboard`: a ready W&B workspace for the callback's metrics."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any


def workspace(entity: str, project: str, prefix: str = "eval", group_by: str | None = None) -> Any:
    """Build the workspace. `group_by` is the config key that tells configurations apart; by default, W&B's group."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    def lines(title: str, *names: str) -> Any:
        return panels.LinePlot(title=title, x=f"{prefix}/step", y=[f"{prefix}/{name}" for name in names])

    def over_runs(title: str, name: str) -> Any:
        """A panel over grouped runs, which is the only kind in which W&B draws a band."""
        return panels.LinePlot(
            title=f"{title}: mean and range of each group's runs",
            x=f"{prefix}/step",
            y=[f"{prefix}/{name}"],
            groupby=panels.Config(group_by) if group_by else "Group",
            groupby_aggfunc="mean",
            groupby_rangefunc="minmax",
        )

    groups = [over_runs("Return", "avg_reward"), over_runs("Success", "success_rate")]
    scores = [
        lines("Return, with its 95% interval", "avg_reward", "avg_reward_ci_low", "avg_reward_ci_high"),
        lines("Success", "success_rate", "success_rate_ci_low", "success_rate_ci_high", "success_once"),
        lines("Episode length", "avg_length"),
    ]
    tasks: list[Any] = [
        panels.LinePlot(title=title, x=f"{prefix}/step", metric_regex=f"^{re.escape(prefix)}/.+/{name}$")
        for title, name in (("Success by task", "success_rate"), ("Return by task", "avg_reward"))
    ]
    tasks.append(panels.WeavePanelSummaryTable(table_name=f"{prefix}/tasks"))
    episodes = [
        panels.MediaBrowser(media_keys=[f"{prefix}/videos"]),
        panels.WeavePanelSummaryTable(table_name=f"{prefix}/episodes"),
    ]
    health = [lines("Seconds for each evaluation", "duration_s"), lines("Capped and failed", "capped_rate", "failed")]
    sections = {"Over runs": groups, "Scores": scores, "Tasks": tasks, "Episodes": episodes, "Cost and health": health}
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"Evaluation: {prefix}",
        sections=[workspaces.Section(name=name, panels=content, is_open=True) for name, content in sections.items()],
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("rl-eval-dashboard", description="Save an evaluation workspace to a W&B project.")
    parser.add_argument("project", metavar="ENTITY/PROJECT")
    parser.add_argument("--prefix", default="eval", help="the callback's prefix")
    parser.add_argument("--group-by", metavar="KEY", help="the hparam that tells configurations apart; or W&B's group")
    options = parser.parse_args(arguments)
    entity, _, project = options.project.partition("/")
    if not entity or not project:
        parser.error("write the project as ENTITY/PROJECT, as in its address on W&B")
    if find_spec("wandb_workspaces") is None:
        sys.exit("rl-eval-dashboard needs wandb-workspaces. Install this package's `[dashboard]` extra.")
    print(workspace(entity, project, options.prefix, options.group_by).save().url)
