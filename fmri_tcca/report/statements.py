"""Merge the statements about several runs into one text.

A statement is a template string. Runs whose templates differ only in their `Measure` and `Counts` values share one
sentence, which gives the median and the range of each value.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from string.templatelib import Template
from typing import Any, NamedTuple

from fmri_tcca.errors import format_count
from fmri_tcca.report.references import Reference


@dataclass(frozen=True)
class Measure:
    """A number that may differ between runs."""

    value: float
    noun: str = ""  # in the singular
    format_spec: str = ",g"


@dataclass(frozen=True)
class Counts:
    """The number of items in each of several categories. A category that a run omits has none."""

    by_category: Mapping[str, int]
    prefix: str = ""  # precedes the list, unless that is empty


class Statement(NamedTuple):
    """One or more sentences about a run. The first starts in lower case, so that it can follow a qualification."""

    template: Template
    has_effect: bool = True  # If it is False for every run that shares the statement, the statement is omitted.


class Paragraph(NamedTuple):
    """A merged text, and the articles that it cites."""

    text: str
    references: set[Reference]


def join_phrases(phrases: Sequence[str]) -> str:
    """Return `phrases` separated by commas, with "and" before the last."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def format_measures(measures: Sequence[Measure]) -> str:
    """Return the common value of `measures`, or else their median and range, followed by their noun."""
    first = measures[0]
    values = [measure.value for measure in measures]
    middle, minimum, maximum = (format(statistic(values), first.format_spec) for statistic in (median, min, max))
    text = minimum if minimum == maximum else f"{middle} [{minimum}–{maximum}]"
    if not first.noun:
        return text
    return f"{text} {first.noun}" if text == "1" else f"{text} {first.noun}s"


def format_counts(counts: Sequence[Counts]) -> str:
    """Return each category of `counts` with its count in parentheses."""
    categories = dict.fromkeys(category for run_counts in counts for category in run_counts.by_category)
    phrases = [
        f"{category} ({format_measures([Measure(item.by_category.get(category, 0)) for item in counts])})"
        for category in categories
    ]
    return counts[0].prefix + join_phrases(phrases) if phrases else ""


def get_merge_key(template: Template) -> tuple[str, ...]:
    """Return the text of `template` without the values that may differ between runs."""
    literals = (
        "" if isinstance(part.value, Measure | Counts) else format(part.value, part.format_spec)
        for part in template.interpolations
    )
    return (*template.strings, *literals)


def render_templates(templates: Sequence[Template]) -> str:
    """Return the text of `templates`, which have the same merge key."""
    first = templates[0]
    text = first.strings[0]
    for index, interpolation in enumerate(first.interpolations):
        values: list[Any] = [template.values[index] for template in templates]
        match interpolation.value:
            case Measure():
                text += format_measures(values)
            case Counts():
                text += format_counts(values)
            case literal:
                text += format(literal, interpolation.format_spec)
        text += first.strings[index + 1]
    return text


def merge_statements(steps: Iterable[Iterable[Statement]], run_count: int) -> Paragraph:
    """Return the text of `steps`, each of which has the statements of all `run_count` runs about one step."""
    sentences = []
    references: set[Reference] = set()
    for statements in steps:
        groups = defaultdict(list)
        for statement in statements:
            groups[get_merge_key(statement.template)].append(statement)
        for group in groups.values():
            if not any(statement.has_effect for statement in group):
                continue
            text = render_templates([statement.template for statement in group])
            if len(group) < run_count:
                text = f"in {format_count(len(group), 'run')}, {text}"
            sentences.append(text[0].upper() + text[1:])
            references.update(value for value in group[0].template.values if isinstance(value, Reference))
    return Paragraph(" ".join(sentences), references)
