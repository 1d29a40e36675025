"""Parcel time series and connectomes, for volumes, surfaces and studies."""

import pickle
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import (
    get_data,
    make_image,
    make_motion_columns,
    read_directory,
    read_sidecar,
    run_cli,
    save_image,
    validate_bids,
    write_json,
    write_table,
)
from nibabel import cifti2, gifti
from nilearn.interfaces.fmriprep import load_confounds
from nilearn.maskers import NiftiLabelsMasker
from physiological_data import draw_traces, write_traces
from scipy import signal, stats

import fmri_tcca

LABELS = [2, 3, 5, 7, 11, 13, 17, 19]


def read_tsv(path, **options):
    return pd.read_csv(path, sep="\t", **options)


def make_atlas(simulation, zoom=1):
    """Return the octants of the brain as a label image, on a grid that is `zoom` times as fine as the run's."""
    is_brain = np.kron(get_data(simulation.mask), np.ones((zoom,) * 3)) > 0
    halves = np.moveaxis(np.indices(is_brain.shape), 0, -1) >= np.array(is_brain.shape) // 2
    affine = simulation.bold.affine @ nib.affines.from_matvec(np.eye(3) / zoom, [(1 / zoom - 1) / 2] * 3)
    return nib.Nifti1Image((np.array(LABELS)[halves @ [1, 2, 4]] * is_brain).astype(np.int16), affine)


@pytest.fixture
def atlas_path(small_simulation, bold_path):
    return save_image(make_atlas(small_simulation), Path("atlas.nii.gz"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("zoom", "options"),
    [(1, []), (3, ["--low-pass", 0.15, "--high-pass", 100, "--global-signal"]), (1, ["--thermal", "--run-starts", 36])],
)
def test_tables_match_nilearn_on_written_image(small_simulation, bold_path, zoom, options):
    data = get_data(small_simulation.bold)
    data[7, 8, 6, 40:] = 0  # a gap
    save_image(make_image(small_simulation.bold, data), bold_path)
    mask = get_data(small_simulation.mask)
    mask[:, :, 8:] = 0
    save_image(nib.Nifti1Image(mask, small_simulation.bold.affine), Path("mask.nii"))
    save_image(make_atlas(small_simulation, zoom).slicer[::-1], Path("atlas.nii"))
    options = [*options, "--mask", "mask.nii", "--censor-volumes", "20-22", "--dummy-scans", 1]
    run_cli("denoise", bold_path, "out.nii", "--atlas", "atlas.nii", *options)

    is_kept = read_tsv("out_confounds.tsv")["keep"].to_numpy(bool)
    expected = NiftiLabelsMasker("atlas.nii", mask_img="mask.nii", standardize=None).fit_transform("out.nii")
    series = read_tsv("out_timeseries.tsv")
    assert list(series) == list(map(str, LABELS))
    assert series[~is_kept].isna().all(axis=None)
    np.testing.assert_allclose(series[is_kept], expected[is_kept], rtol=1e-6)

    run_indices = np.searchsorted(read_sidecar("out")["RunStarts"], range(72), "right")
    centred = series - series.groupby(run_indices).transform("mean")
    np.testing.assert_allclose(read_tsv("out_connectivity.tsv", index_col=0), centred.corr(), atol=1e-5)
    expected_se = np.sqrt(fmri_tcca.estimate_fisher_z_variance(centred, is_kept))
    np.testing.assert_allclose(read_tsv("out_connectivity_se.tsv", index_col=0), expected_se, rtol=1e-4)
    labels = get_data(make_atlas(small_simulation))
    expected_coverage = [mask[labels == label].mean() for label in LABELS]
    np.testing.assert_allclose(read_tsv("out_coverage.tsv")["coverage"], expected_coverage, rtol=1e-5)


def test_input_matrix_uses_retained_volumes(small_simulation):
    atlas = make_atlas(small_simulation)
    result = fmri_tcca.denoise(small_simulation.bold, atlas=atlas, mask=small_simulation.mask, censor_volumes=[9])
    data = np.delete(get_data(small_simulation.bold), 9, axis=3).astype(float)
    expected = np.corrcoef([data[get_data(atlas) == label].mean(0) for label in LABELS])
    np.testing.assert_allclose(result.connectome.input_correlations, expected, atol=1e-4)


def test_automatic_mask_excludes_scalp_and_image_is_unchanged():
    simulation = fmri_tcca.simulate(seed=2, shape=(24, 28, 22), volumes=40, scalp=True)
    whole_grid = nib.Nifti1Image(1 + (np.indices((24, 28, 22))[0] > 11).astype(np.int16), simulation.bold.affine)
    result = fmri_tcca.denoise(simulation.bold, atlas=whole_grid)
    is_outside_brain = get_data(simulation.mask) == 0
    assert (get_data(result.parcels) > 0)[is_outside_brain].sum() < 0.1 * get_data(result.mask)[is_outside_brain].sum()
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(fmri_tcca.denoise(simulation.bold).cleaned))


def test_parcel_beyond_field_of_view_is_missing(small_simulation):
    result = fmri_tcca.denoise(small_simulation.bold.slicer[:, :, :7], atlas=make_atlas(small_simulation))
    assert (result.coverage[:4] > 0.8).all()
    assert (result.coverage[4:].between(0.1, 0.45)).all()
    assert result.timeseries.isna().all().tolist() == [False] * 4 + [True] * 4
    assert result.connectivity.notna().sum().tolist() == [4] * 4 + [0] * 4
    assert any("n/a for 4 of 8 parcels" in warning for warning in result.sidecar["Warnings"])


@pytest.mark.parametrize("options", [{"keep_trend": False}, {"high_pass": 100, "low_pass": 0.1}])
def test_null_edges_have_nominal_false_positive_rate(options):
    rng = np.random.default_rng(0)
    labels = np.kron(np.arange(1, 126).reshape(5, 5, 5), np.ones((3, 3, 3))).astype(np.int16)
    parcel_series = signal.lfilter([1], [1, -0.6], rng.standard_normal((126, 300)))
    data = 1000 + 3 * parcel_series[labels] + 8 * rng.standard_normal((*labels.shape, 300))
    affine = np.diag([4, 4, 4, 1])
    result = fmri_tcca.denoise(
        nib.Nifti1Image(data.astype(np.float32), affine),
        tr=2,
        mask=labels > 0,
        atlas=nib.Nifti1Image(labels, affine),
        censor_volumes=rng.choice(300, 45, replace=False),
        **options,
    )
    edges = np.triu_indices(125, 1)
    z_scores = np.arctanh(result.connectivity.to_numpy()[edges]) / result.connectivity_se.to_numpy()[edges]
    assert 0.04 < (abs(z_scores) > stats.norm.isf(0.025)).mean() < 0.06


def test_names_come_from_table_and_stay_text(bold_path, atlas_path):
    names = ["=1+1", "a b", 'c"d', "same", "same", "é", "n", "o"]
    write_table(Path("atlas.tsv"), {"index": [0, *LABELS[::-1]], "name": ["background", *names[::-1]]})
    run_cli("denoise", bold_path, "out.nii", "--atlas", atlas_path)
    expected = ["'=1+1", "a b", 'c"d', "same (7)", "same (11)", "é", "n", "o"]
    matrix = read_tsv("out_connectivity.tsv", index_col=0)
    assert list(matrix) == list(matrix.index) == list(read_tsv("out_timeseries.tsv")) == expected
    assert list(read_tsv("out_coverage.tsv")["parcel"]) == expected


def test_apply_and_save_repeat_connectome_without_atlas(bold_path, atlas_path):
    result = fmri_tcca.denoise(bold_path, "a/out.nii", atlas=atlas_path)
    expected_files = read_directory(Path("a"))
    atlas_path.unlink()
    pickle.loads(pickle.dumps(result)).save("b/out.nii")
    assert Path("b/out_connectivity.tsv").read_bytes() == expected_files[Path("out_connectivity.tsv")]
    run_cli("apply", bold_path, "a/out", "a/out.nii", "--overwrite", "--noise", 1)
    assert Path("a/out_connectivity.tsv").read_bytes() != expected_files[Path("out_connectivity.tsv")]
    run_cli("apply", bold_path, "a/out", "a/out.nii", "--overwrite", "--discard-edits")
    assert read_directory(Path("a")) == expected_files
    pd.testing.assert_frame_equal(fmri_tcca.apply(bold_path, result).timeseries, result.timeseries)
    assert fmri_tcca.apply(bold_path, result, other_space=True).timeseries is None


def test_apply_adds_atlas_and_overwrite_removes_its_files(bold_path, atlas_path):
    fmri_tcca.denoise(bold_path, "out.nii")
    applied = fmri_tcca.apply(bold_path, "out", "out.nii", atlas=atlas_path, overwrite=True)
    pd.testing.assert_frame_equal(applied.timeseries, fmri_tcca.denoise(bold_path, atlas=atlas_path).timeseries)
    fmri_tcca.denoise(bold_path, "out.nii", overwrite=True)
    assert not [*Path().glob("out_co*ty*"), *Path().glob("out_parcels*")]


@pytest.mark.parametrize(
    ("change_labels", "shift_mm", "message"),
    [
        (lambda labels: labels / 4, 0, "must have integer labels"),
        (lambda labels: np.stack([labels, labels], -1), 0, "must be one map"),
        (lambda labels: labels * 0, 0, "has 0 parcels"),
        (lambda labels: np.arange(labels.size).reshape(labels.shape), 0, "must have 2 to 2000"),
        (lambda labels: labels, 500, "different spaces"),
        (lambda labels: labels, 100, "different spaces"),
    ],
)
def test_invalid_atlas_rejected(small_simulation, bold_path, change_labels, shift_mm, message):
    atlas = make_atlas(small_simulation)
    affine = nib.affines.from_matvec(np.eye(3), [shift_mm, shift_mm / 2, 0]) @ atlas.affine
    save_image(nib.Nifti1Image(change_labels(get_data(atlas)).astype(np.float32), affine), Path("atlas.nii"))
    assert message in run_cli("denoise", bold_path, "out/a.nii", "--atlas", "atlas.nii", status=3)
    assert not read_directory(Path("out"))


def test_incomplete_table_and_two_atlases_rejected(bold_path, atlas_path):
    with pytest.raises(fmri_tcca.InputError, match="0 rows with the index 3"):
        fmri_tcca.denoise(bold_path, atlas=atlas_path, atlas_labels=pd.DataFrame({"index": [2], "name": ["a"]}))
    with pytest.raises(fmri_tcca.InputError, match="one `atlas` for each space"):
        fmri_tcca.denoise(bold_path, atlas=[atlas_path, atlas_path])


def make_cifti(values, row_axis, vertices, vertex_count=300):
    """Return a CIFTI image of `vertices` in each hemisphere, and 27 voxels."""
    brain_models = (
        cifti2.BrainModelAxis.from_surface(vertices, vertex_count, "CortexLeft")
        + cifti2.BrainModelAxis.from_surface(vertices, vertex_count, "CortexRight")
        + cifti2.BrainModelAxis.from_mask(np.ones((3, 3, 3)), "ThalamusLeft", np.eye(4))
    )
    return cifti2.Cifti2Image(values.astype(np.float32), (row_axis, brain_models))


def test_cifti_atlas_matched_by_vertex(small_simulation, bold_path):
    series = get_data(small_simulation.bold)[get_data(small_simulation.mask) > 0][:507].T
    save_image(make_cifti(series, cifti2.SeriesAxis(0, 2, 72), np.arange(60, 300)), Path("in.dtseries.nii"))
    labels = np.r_[1 + np.arange(600) // 100, np.full(27, 7)]
    label_axis = cifti2.LabelAxis(["a"], [{label: (f"area {label}", (0, 0, 0, 1)) for label in range(8)}])
    save_image(make_cifti(labels[None], label_axis, np.arange(300)), Path("atlas.dlabel.nii"))
    result = fmri_tcca.denoise("in.dtseries.nii", "out.dtseries.nii", atlas="atlas.dlabel.nii")

    assert result.coverage.to_dict() == {f"area {label}": 0.4 if label in (1, 4) else 1 for label in range(1, 8)}
    cleaned = get_data(Path("out.dtseries.nii"))
    np.testing.assert_allclose(result.timeseries["area 5"], cleaned[:, 280:380].mean(1, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(result.timeseries["area 7"], cleaned[:, 480:].mean(1, dtype=float), rtol=1e-6)
    pd.testing.assert_frame_equal(fmri_tcca.apply("in.dtseries.nii", "out").timeseries, result.timeseries)

    save_image(make_cifti(labels[None], label_axis, np.arange(300), 400), Path("other.dlabel.nii"))
    with pytest.raises(fmri_tcca.InputError, match="mesh of the atlas has 400 vertices"):
        fmri_tcca.denoise("in.dtseries.nii", atlas="other.dlabel.nii")
    with pytest.raises(fmri_tcca.InputError, match="atlas is CIFTI data, and the run is volumetric"):
        fmri_tcca.denoise(bold_path, atlas="atlas.dlabel.nii")


def test_gifti_atlas_matched_by_hemisphere(small_simulation, bold_path):
    series = get_data(small_simulation.bold)[get_data(small_simulation.mask) > 0][:300].T
    save_image(gifti.GiftiImage(darrays=list(map(gifti.GiftiDataArray, series))), Path("hemi-R_bold.func.gii"))
    for prefix in ("lh", "rh"):
        atlas = gifti.GiftiImage(darrays=[gifti.GiftiDataArray(np.arange(300, dtype=np.int32) // 100, "label")])
        for label in (1, 2):
            atlas.labeltable.labels.append(gifti.GiftiLabel(label))
            atlas.labeltable.labels[-1].label = f"{prefix}{label}"
        save_image(atlas, Path(f"{prefix}.label.gii"))
    result = fmri_tcca.denoise("hemi-R_bold.func.gii", tr=2, atlas=["lh.label.gii", "rh.label.gii"])
    cleaned = np.array(result.cleaned.agg_data(), float)
    assert list(result.timeseries) == ["rh1", "rh2"]
    np.testing.assert_allclose(result.timeseries["rh2"], cleaned[:, 200:].mean(1), rtol=1e-6)


def test_one_bids_command_writes_valid_connectomes(small_simulation, bold_path):
    root = Path("raw/derivatives/fmriprep")
    write_json(Path("raw/dataset_description.json"), Name="a", BIDSVersion="1.10.0")
    write_json(root / "dataset_description.json", Name="a", BIDSVersion="1.10.0", DatasetType="derivative")
    write_json(Path("raw/task-rest_bold.json"), SliceTiming=[index / 6 for index in range(12)])
    for channel, trace in draw_traces(144).items():
        write_traces(Path(f"raw/sub-1/func/sub-1_task-rest_run-1_recording-{channel}_physio.tsv.gz"), {channel: trace})
    for run in (1, 2):
        prefix = f"sub-1/func/sub-1_task-rest_run-{run}"
        write_table(root / f"{prefix}_desc-confounds_timeseries.tsv", make_motion_columns(small_simulation.motion))
        for space in ("", "_space-MNI152NLin6Asym"):
            save_image(small_simulation.bold.slicer[...], root / f"{prefix}{space}_desc-preproc_bold.nii.gz")
            write_json(root / f"{prefix}{space}_desc-preproc_bold.json", RepetitionTime=2, SliceTimingCorrected=False)
    atlas_path = save_image(make_atlas(small_simulation, 3), Path("tpl-MNI152NLin6Asym_atlas-A_res-1_dseg.nii.gz"))
    write_table(Path("atlas-A_dseg.tsv"), {"index": LABELS, "name": "abcdefgh"})
    command = [
        "bids",
        root,
        "out",
        "participant",
        "--physio",
        "--atlas",
        atlas_path,
        "--high-pass",
        128,
        "--desc",
        "preproc",
    ]
    command += ["--censor", 0.5, "--censor-dvars", 4, "--censor-volumes", 5, "--motion-filter", 12, 16, "--jobs", 1]
    output = run_cli(*command)

    validate_bids("out")
    assert output.count("No physiological recording was found") == 2
    native_stem, template_stem = (
        f"out/sub-1/func/sub-1_task-rest_run-1{space}_desc-preproc_bold" for space in ("", "_space-MNI152NLin6Asym")
    )
    assert list(read_tsv(f"{template_stem}_connectivity.tsv", index_col=0)) == list("abcdefgh")
    assert not Path(f"{native_stem}_connectivity.tsv").exists()
    native, template = read_sidecar(native_stem), read_sidecar(template_stem)
    assert (native["PhysiologicalNoise"]["SliceTiming"], template["PhysiologicalNoise"]["SliceTiming"]) == (True, False)
    assert template["PhysiologicalNoise"]["Recordings"] == ["cardiac", "respiratory"]
    assert 5 in template["CensoredVolumes"] == native["CensoredVolumes"]
    assert len(load_confounds(f"{template_stem}.nii.gz", strategy=["motion"])[0]) == 72
    assert "4 skipped" in run_cli(*command)

    error = run_cli(
        "bids", root, "other", "participant", "--atlas", atlas_path.rename("tpl-Other_dseg.nii.gz"), status=1
    )
    assert "the atlas is in Other" in error


def test_group_computes_qc_fc_from_parcels(small_simulation, bold_path, atlas_path):
    rng = np.random.default_rng(0)
    data = get_data(small_simulation.bold)
    stems = [f"out/run{index}" for index in range(10)]
    for index, stem in enumerate(stems):
        image = make_image(small_simulation.bold, data + 30 * rng.standard_normal(data.shape, np.float32))
        motion = small_simulation.motion * (index + 1) / 10
        fmri_tcca.denoise(image, f"{stem}.nii", atlas=atlas_path, motion=motion, components=4, keep_kinds="local")
    fmri_tcca.group("out")

    page = Path("out/group.html").read_text()
    displacements_mm = np.array([[read_sidecar(stem)["MeanFramewiseDisplacement"]] for stem in stems])
    expected = []
    for suffix in ("connectivity_before", "connectivity"):
        edges = [read_tsv(f"{stem}_{suffix}.tsv", index_col=0).to_numpy()[np.triu_indices(8, 1)] for stem in stems]
        expected.append(np.median(abs(stats.pearsonr(np.arctanh(edges), displacements_mm, axis=0).statistic)))
    assert "8 parcels of atlas.nii.gz" in page
    shown = re.search(r"Median absolute QC-FC</th><td>(.*?)</td><td>(.*?)</td>", page).groups()
    assert list(map(float, shown)) == pytest.approx(expected, abs=0.006)
