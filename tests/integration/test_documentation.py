"""The manual's examples, links and thresholds, and the Boutiques descriptor, are current."""

import os
import re
import subprocess
import sys

import pytest
from helpers import PATH, ROOT

from fmri_tcca.method.classification.rules import PROTECTIONS, RULES

PAGE_PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PROMPT = "$ "
# `sh` and other blocks are not run, because they need a study or a cluster.
RUNNABLE_BLOCK_PATTERN = re.compile(r"```(console|python)\n(.*?)```", re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]+)")
NUMBER_PATTERN = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def run_example(command, working_directory):
    return subprocess.check_output(command, cwd=working_directory, env=os.environ | {"PATH": PATH}, text=True)


def parse_transcript(block):
    """Return the shell script and the expected output of a `console` block."""
    lines = block.splitlines()
    command_lines = [line.removeprefix(PROMPT) for line in lines if line.startswith(PROMPT)]
    output_lines = [line for line in lines if not line.startswith(PROMPT)]
    return "\n".join(command_lines), "\n".join(output_lines)


def parse_number(text):
    return float(text.replace(",", ""))


def assert_output_matches(actual_output, expected_output):
    """Compare the words exactly, and the numbers to one unit of the last digit, as rounding varies by processor."""
    assert NUMBER_PATTERN.sub("#", actual_output).split() == NUMBER_PATTERN.sub("#", expected_output).split()
    number_pairs = zip(NUMBER_PATTERN.findall(actual_output), NUMBER_PATTERN.findall(expected_output))
    for actual_text, expected_text in number_pairs:
        decimal_count = len(expected_text.partition(".")[2])
        tolerance = 1.01 * 10.0**-decimal_count
        assert parse_number(actual_text) == pytest.approx(parse_number(expected_text), abs=tolerance)


def format_criteria(criteria):
    return " and ".join(
        f"`{criterion.metric.column}` {'<' if criterion.is_upper_bound else '>'} {criterion.threshold:g}"
        for criterion in criteria
    )


def read_table_rows(page_name, first_heading):
    """Return the cells of each body row of the table whose first column is `first_heading`."""
    page_text = (ROOT / "docs" / page_name).read_text()
    table_text = page_text.split(f"\n| {first_heading} |")[1].split("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table_text.splitlines()[2:]]


def test_documented_rules_match_code():
    expected_rows = [
        [
            rule.name,
            f"`{rule.artefact_class}`",
            format_criteria([rule.primary_criterion]),
            "; ".join(map(format_criteria, rule.supporting_criteria)) or "None",
        ]
        for rule in RULES
    ]
    assert [row[:4] for row in read_table_rows("method.md", "Rule")] == expected_rows


def test_documented_protections_match_code():
    expected_rows = [[protection.name, format_criteria(protection.criteria)] for protection in PROTECTIONS]
    assert [row[:2] for row in read_table_rows("method.md", "Protection")] == expected_rows


def test_boutiques_descriptor_is_current():
    expected_text = run_example([sys.executable, "scripts/make_boutiques.py"], ROOT)
    assert (ROOT / "data" / "boutiques.json").read_text() == expected_text, "run scripts/make_boutiques.py"


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_examples_run_and_links_resolve(page_path, tmp_path):
    page_text = page_path.read_text()
    (tmp_path / "data").symlink_to(ROOT / "data")
    for language, block in RUNNABLE_BLOCK_PATTERN.findall(page_text):
        if language == "python":
            run_example([sys.executable, "-c", block], tmp_path)
            continue
        script, expected_output = parse_transcript(block)
        actual_output = run_example(["bash", "-ec", script], tmp_path)
        if expected_output:
            assert_output_matches(actual_output, expected_output)
    for link_target in RELATIVE_LINK_PATTERN.findall(page_text):
        assert (page_path.parent / link_target).exists()
