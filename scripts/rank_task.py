"""Print, as Markdown, the rank of the task among the components of `decompose`, with and without the manual's recipe.

Usage: rank_task.py IMAGE CYCLE_S [IMAGE CYCLE_S ...]. CYCLE_S is the time from one block onset to the next. The
`events.tsv` in an image's directory is used only for scoring: the task component is the one that correlates most
with the response to all events together.
"""

import sys
from itertools import batched
from pathlib import Path

import numpy as np
from runs import load_scored_run

from fmri_tcca.method import exploration
from fmri_tcca.parameters import Settings

RECIPE_COMPONENT_COUNT = 8
CONVENTIONAL_CUTOFF_S = 128


def build_settings(cycle_s):
    """Return the settings to compare for a block cycle of `cycle_s` seconds, by column title."""
    return {
        "Defaults": Settings(),
        "128 s, K = 8": Settings(high_pass=CONVENTIONAL_CUTOFF_S, components=RECIPE_COMPONENT_COUNT),
        "Two cycles, default K": Settings(high_pass=2 * cycle_s),
        "Two cycles, K = 8": Settings(high_pass=2 * cycle_s, components=RECIPE_COMPONENT_COUNT),
    }


def format_task_rank(run, settings):
    """Return the one-based rank of the task component of `run`, and its absolute correlation with the response."""
    result = exploration.decompose(run.series.copy(order="K"), run.context, settings)
    correlations = abs(np.corrcoef(run.task.sum(1), result.components.time_courses.T)[0, 1:])
    return f"{correlations.argmax() + 1} ({correlations.max():.2f})"


def print_table(arguments):
    """Print one row for each pair of an image path and a block cycle in `arguments`."""
    for row_index, (path, cycle_s) in enumerate(batched(arguments, 2, strict=True)):
        settings_by_title = build_settings(float(cycle_s))
        if row_index == 0:
            print("| Run | Cycle |", " | ".join(settings_by_title), "|")
            print("|---" * (2 + len(settings_by_title)) + "|")
        run = load_scored_run(Path(path))
        cells = [format_task_rank(run, settings) for settings in settings_by_title.values()]
        print(f"| {run.name} | {cycle_s} s |", " | ".join(cells), "|")


if __name__ == "__main__":
    print_table(sys.argv[1:])
