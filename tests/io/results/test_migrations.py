"""Migration of stored results from earlier formats."""

import json
from copy import deepcopy

import numpy as np
import pytest
from helpers import ROOT

from fmri_tcca.io.results import migrations
from fmri_tcca.io.results.sidecar import FORMAT_VERSION, read_summary
from fmri_tcca.method.classification.labelling import MANUAL

FORMAT_VERSIONS = range(1, FORMAT_VERSION + 1)


def get_sidecar_path(version):
    """Return the path of the sidecar that was written with format `version`."""
    return ROOT / "tests" / "formats" / str(version) / "out.json"


def load_sidecar(version):
    """Return the content of the sidecar that was written with format `version`."""
    return json.loads(get_sidecar_path(version).read_text())


def test_migrations_cover_every_format():
    names = [migrate.__name__ for migrate in migrations.MIGRATIONS]
    assert names == [f"migrate_format_{version}" for version in FORMAT_VERSIONS[:-1]]


@pytest.mark.parametrize(("command", "is_unmixed"), [("denoise", True), ("decompose", False)])
def test_format_1_infers_unmixed(command, is_unmixed):
    migrated = migrations.migrate_format_1(load_sidecar(1) | {"Command": command})
    assert migrated["Unmixed"] is is_unmixed
    assert migrated["RunStarts"] == [0]


def test_format_2_removes_trend():
    content = load_sidecar(2)
    assert migrations.migrate_format_2(content)["Settings"] == content["Settings"] | {"keep_trend": False}


def test_format_3_adds_step_volumes():
    content = load_sidecar(3)
    assert migrations.migrate_format_3(content) == content | {"StepVolumes": []}


def test_format_4_drops_retired_fields():
    content = load_sidecar(4) | {"TaskName": "rest"}
    migrated = migrations.migrate_format_4(content | {"SharedWeights": [1.0], "LabelsRead": "1a2b"})
    assert migrated == content | {"InputWarnings": []}


def test_format_5_adds_echo_times():
    content = load_sidecar(5)
    assert migrations.migrate_format_5(content) == content | {"EchoTimes": []}


def test_format_6_computes_displacement():
    motion = [[0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0], [1, 0, 0, 0.01, 0, 0]]
    migrated = migrations.migrate_format_6(load_sidecar(6) | {"Regressors": {"motion": motion}})
    assert migrated["DisplacementFrom"] == "motion"
    np.testing.assert_allclose(migrated["Regressors"]["displacement"], [[0], [1], [0.5]])


def test_format_6_retains_stored_displacement():
    content = {"DisplacementFrom": "confounds", "Regressors": {"motion": [[0] * 6], "displacement": [[0.25]]}}
    assert migrations.migrate_format_6(load_sidecar(6) | content).items() >= content.items()


def test_format_6_without_motion():
    content = load_sidecar(6) | {"Regressors": {}, "Unmixed": False}
    assert migrations.migrate_format_6(content) == content | {"DisplacementFrom": None}


def test_format_6_keeps_local_noise():
    content = load_sidecar(6)
    content["Settings"]["keep_kinds"] = ["ghost"]
    assert migrations.migrate_format_6(content)["Settings"] == content["Settings"] | {"keep_kinds": ["ghost", "local"]}


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_migration_leaves_input_unchanged(version):
    content = load_sidecar(version)
    original = deepcopy(content)
    migrations.migrate_sidecar(content)
    assert content == original


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_read_summary_migrates_every_format(version):
    content = load_sidecar(version)
    summary = read_summary(get_sidecar_path(version))
    assert summary.format_version == version
    assert summary.settings.keep_trend == content["Settings"].get("keep_trend", False)
    assert summary.echo_times == content.get("EchoTimes", [])


def test_format_1_classification_is_recovered():
    reasons = ["thermal", "edge", "widespread", "spike", "unknown"]
    recovered = migrations.recover_classification(1, np.array([True, True, False, True, True]), reasons)
    assert recovered.is_noise.tolist() == [False, True, False, True, True]
    assert recovered.automatic_weights == [0, 1, 0, 1, 0]
    assert recovered.automatic_reasons == ["weak", "motion", "bold-like", "spike", MANUAL]


def test_stored_classification_is_not_recovered():
    assert migrations.recover_classification(2, np.array([True]), ["thermal"]) is None


def test_file_types_inferred_before_format_5():
    minimal_types = migrations.list_file_types({})
    all_types = migrations.list_file_types({"Settings": {"thermal": True}, "ConfoundsTable": "a.tsv"})
    assert "mixing" in minimal_types
    assert "edits" not in minimal_types
    assert all_types - minimal_types == {"noise", "confounds", "descriptions"}
    assert migrations.list_file_types({"Files": {"mask": "a_mask.nii.gz"}}) == {"mask"}


def test_cleaned_confounds_substitute_before_format_5(tmp_path):
    stem, table = tmp_path / "out", tmp_path / "out_confounds.tsv"
    assert migrations.find_cleaned_confounds(stem, {}, table.name) is None
    table.touch()
    assert migrations.find_cleaned_confounds(stem, {}, table.name) == table
    assert migrations.find_cleaned_confounds(stem, {"confounds": table.name}, table.name) is None


def test_shared_confounds_only_before_format_5():
    assert migrations.has_shared_confounds_only(load_sidecar(4))
    assert not migrations.has_shared_confounds_only(load_sidecar(5))
