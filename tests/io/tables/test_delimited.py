"""Parsing and formatting of delimited tables."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_cli

import fmri_tcca
from fmri_tcca.io.tables.delimited import format_table, read_table

EVENTS_TSV = "onset\tduration\ttrial_type\n-4\t0\tface\n10.5\t2\tleft hand\n"
DIALECTS = {
    "byte_order_mark": "\ufeff" + EVENTS_TSV,
    "crlf": EVENTS_TSV.replace("\n", "\r\n"),
    "cr": EVENTS_TSV.replace("\n", "\r"),
    "comment_and_unicode_minus": "# a comment\n\n" + EVENTS_TSV.replace("-", "−"),
    "commas": EVENTS_TSV.replace("\t", ","),
    "semicolons": EVENTS_TSV.replace("\t", ";"),
    "semicolons_and_decimal_commas": EVENTS_TSV.replace("\t", ";").replace(".", ","),
    "decimal_commas": EVENTS_TSV.replace(".", ","),
    "title_with_comma": "Run 1, as exported\n\n" + EVENTS_TSV,
    "padded_titles": "Events;;\nParticipant;7;\n" + EVENTS_TSV.replace("\t", ";"),
    "title_above_csv": "The events of run 1\n" + EVENTS_TSV.replace("\t", ","),
    "padded_commas": EVENTS_TSV.replace("\t", " , "),
    "trailing_empty_cells": EVENTS_TSV.replace("\n", "\t\t\n") + "\t\t\n\n",
    "capitalised_header": EVENTS_TSV.replace("onset", "ONSET").replace("trial_type", "Trial Type"),
    "spaces_and_quotes": EVENTS_TSV.replace("\t", " ").replace("left hand", '"left hand"'),
    "missing_value_and_no_final_newline": EVENTS_TSV.replace("\t0\t", "\tn/a\t").rstrip(),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_parse_to_same_table(tmp_path, dialect):
    path = tmp_path / "events.tsv"
    path.write_bytes(DIALECTS[dialect].encode())
    table = read_table(path)
    assert table.parse_numbers("onset").tolist() == [-4, 10.5]
    assert table.parse_numbers("duration", 0).tolist() == [0, 2]
    assert table.get_cells("trial_type") == ["face", "left hand"]


@pytest.mark.parametrize("delimiter", ["\t", ";", ",", " "])
@pytest.mark.parametrize("text", ["255,255,255", "win $1,000", "1,000", "left;right"])
def test_text_column_may_contain_commas(tmp_path, delimiter, text):
    path = tmp_path / "events.txt"
    events = pd.DataFrame({"onset": [4.5, 60.5], "duration": 12, "trial_type": text})
    events.to_csv(path, sep=delimiter, index=False)
    table = read_table(path)
    assert table.parse_numbers("onset").tolist() == [4.5, 60.5]
    assert table.get_cells("trial_type") == [text, text]


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (EVENTS_TSV.replace("-4", "1,250").encode(), "numbers with commas and with points"),
        (EVENTS_TSV.replace("10.5", "#DIV/0!").encode(), r"row 2 \(line 3\), column onset"),
        (EVENTS_TSV.replace("10.5", "1_0").encode(), "not a number"),
        (EVENTS_TSV.replace("10.5", "10,5").replace("\t", ",").encode(), "expected 3 values; got 4"),
        (EVENTS_TSV.replace("duration", "onset").encode(), "2 columns named"),
        (EVENTS_TSV.encode("utf-16"), "not UTF-8"),
        (b"", "is empty"),
    ],
    ids=["ambiguous_comma", "spreadsheet_error", "underscore", "extra_cell", "duplicate_column", "utf_16", "empty"],
)
def test_malformed_table_is_rejected(tmp_path, content, expected_cause):
    path = tmp_path / "events.tsv"
    path.write_bytes(content)
    with pytest.raises(fmri_tcca.TccaError, match=expected_cause):
        read_table(path).parse_numbers("onset")


@pytest.mark.parametrize("column_count", [1, 6])
def test_missing_header_is_reported(small_simulation, bold_path, column_count):
    np.savetxt("regressors.txt", small_simulation.motion[:, :column_count])
    message = run_cli("denoise", bold_path, "out.nii", "--confounds", "regressors.txt", status=3)
    assert "regressors.txt has no header row" in message


def test_format_table_escapes_spreadsheet_formula():
    assert format_table(["run", "value"], [["=cmd()", -1.5]]) == "run\tvalue\n'=cmd()\t-1.5\n"
