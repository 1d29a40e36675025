"""Selection of images by a BIDS filter file, which must match fMRIPrep's."""

from pathlib import Path

import pytest
from helpers import write_json

from fmri_tcca.errors import InputError
from fmri_tcca.parameters import Selection
from fmri_tcca.study.bids import Dataset

ENTITIES_BY_SUBJECT = {
    "a": "task-go",
    "b": "task-go_acq-x_run-01",
    "c": "task-go_acq-y_run-10",
    "d": "task-rest_acq-01_run-2",
}
QUERY_CASES = [  # a "bold" query, and the concatenated labels of the subjects that it selects
    ({}, "abcd"),
    ({"acquisition": "x"}, "b"),
    ({"acquisition": None}, "a"),
    ({"acquisition": "*"}, "bcd"),
    ({"acquisition": ["y", None]}, "ac"),
    ({"acquisition": ["*", None]}, "abcd"),
    ({"acquisition": []}, "abcd"),
    ({"acquisition": "<Query.NONE: 1>"}, "a"),
    ({"acquisition": "<Query.ANY: 2>"}, "bcd"),
    ({"acquisition": "<Query.REQUIRED: 2>"}, "bcd"),
    ({"acquisition": ["x", "<Query.OPTIONAL: 3>"]}, "abcd"),
    ({"acquisition": ["x", "1"]}, "b"),
    ({"run": 1}, "b"),
    ({"run": ["002", "10"]}, "cd"),
    ({"task": "go", "run": "*"}, "bc"),
    ({"datatype": "func", "suffix": "bold", "extension": "nii.gz", "part": ["mag", None], "flip": None}, "abcd"),
    ({"RepetitionTime": 2.0}, "abc"),
    ({"RepetitionTime": 0.8}, "d"),
]


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    """A dataset in the directory `data`, with one placeholder image for each subject."""
    monkeypatch.chdir(tmp_path)
    write_json(Path("data/task-go_bold.json"), RepetitionTime=2.0)
    write_json(Path("data/task-rest_bold.json"), RepetitionTime=0.8)
    for subject, entities in ENTITIES_BY_SUBJECT.items():
        write_json(Path(f"data/sub-{subject}/func/sub-{subject}_{entities}_bold.nii.gz"))


def select_subjects(queries, **selection_options):
    """Return the concatenated labels of the subjects that a filter file with `queries` selects."""
    filter_path = Path("filter.json")
    write_json(filter_path, **queries)
    dataset = Dataset(Path("data"), Selection(bids_filter_file=filter_path, **selection_options))
    return "".join(image.entities["sub"] for image in dataset.selected_images)


def select_with_pybids(query):
    """Return the concatenated labels of the subjects that pybids selects for the "bold" `query` of a filter file."""
    pybids = pytest.importorskip("bids.layout")
    special_values = {None: pybids.Query.NONE, "*": pybids.Query.ANY}
    special_values |= {f"<Query.{name}: {member.value}>": member for name, member in pybids.Query.__members__.items()}

    def decode_value(value):
        """JSON cannot represent a `Query`, so a filter file encodes it as null, "*" or its repr."""
        if isinstance(value, list):
            return [decode_value(element) for element in value]
        return special_values.get(value, value)

    filters = {"suffix": "bold", "extension": ".nii.gz"}
    filters |= {name: decode_value(value) for name, value in query.items()}
    images = pybids.BIDSLayout("data", validate=False).get(**filters)
    return "".join(sorted(image.entities["subject"] for image in images))


@pytest.mark.parametrize(("query", "expected_subjects"), QUERY_CASES, ids=str)
def test_query_selection_matches_pybids(query, expected_subjects):
    assert select_subjects({"bold": query}) == expected_subjects
    assert select_with_pybids(query) == expected_subjects


def test_query_compares_metadata_numerically():
    """pybids selects nothing here, because the sidecar has 2.0."""
    assert select_subjects({"bold": {"RepetitionTime": 2}}) == "abc"


def test_query_accepts_short_entity_key():
    """pybids accepts only the long name, `acquisition`."""
    assert select_subjects({"bold": {"acq": "x"}}) == "b"


def test_non_bold_queries_ignored():
    assert select_subjects({"t1w": {"run": 1}}) == "abcd"
    assert select_subjects({"bold": {"run": 2}, "t1w": {"run": 1}, "unknown_query": {"run": 1}}) == "d"


def test_task_option_overrides_filter_file():
    assert select_subjects({"bold": {"task": "go"}}, task=["rest"]) == "d"


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ({"bold": {"sesion": None}}, "has the key 'sesion'.*Did you mean 'session'"),
        ({"bold": {"EchoTime": None}}, "has the key 'EchoTime'"),
        ({"bold": {"run": ["Query.NONE"]}}, "unknown value 'Query.NONE'"),
        ({"bold": {"run": 3}}, "no BOLD run"),
        ({"bold": None}, "top-level key 'bold'"),
        ({"bold": {}, "run": 1}, "top-level key 'run'"),
        ({"func": {"run": 1}}, "top-level key 'func'"),
    ],
)
def test_invalid_filter_file_rejected(queries, message):
    with pytest.raises(InputError, match=message):
        select_subjects(queries)
