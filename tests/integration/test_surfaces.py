"""Denoising and auditing of CIFTI and GIFTI data."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import detrend_series, get_data, read_sidecar, run_cli, save_image
from nibabel import cifti2, gifti
from nilearn.datasets import fetch_surf_fsaverage
from scipy.spatial import ConvexHull

import fmri_tcca
from fmri_tcca.io.images import reader

VERTEX_COUNT = 2000
MEDIAL_WALL_VERTEX_COUNT = 30  # the first vertices, whose series are zero
VOLUME_COUNT = 150  # of `large_simulation`
GOLDEN_ANGLE_RAD = 2.399963
DENSE_SERIES_INTENT_CODE = 3002


@dataclass(frozen=True)
class SurfaceRun:
    """A mesh, with the noisy series and the neural signal, both of shape (VERTEX_COUNT, VOLUME_COUNT)."""

    mesh: gifti.GiftiImage
    series: np.ndarray
    truth: np.ndarray


@pytest.fixture(scope="module")
def surface_run(large_simulation):
    """The simulated run, sampled at a Fibonacci lattice on an ellipsoid in its grey matter."""
    heights = np.linspace(-1, 1, VERTEX_COUNT + 2)[1:-1]
    azimuths = GOLDEN_ANGLE_RAD * np.arange(VERTEX_COUNT)
    radii = np.sqrt(1 - heights**2)
    points = np.c_[radii * np.cos(azimuths), radii * np.sin(azimuths), heights]
    mesh = gifti.GiftiImage(
        darrays=[
            gifti.GiftiDataArray(points.astype("f4"), "pointset"),
            gifti.GiftiDataArray(ConvexHull(points).simplices, "triangle"),
        ]
    )
    grid_shape = np.array(large_simulation.bold.shape[:3])
    grid_centre = (grid_shape - 1) / 2
    semi_axes = 0.35 * grid_shape
    voxel_indices = tuple(np.rint(points * semi_axes + grid_centre).astype(int).T)
    noise = 5 * np.random.default_rng(0).standard_normal((VERTEX_COUNT, VOLUME_COUNT), "f4")
    series = get_data(large_simulation.bold)[voxel_indices] + noise
    series[:MEDIAL_WALL_VERTEX_COUNT] = 0
    return SurfaceRun(mesh, series, get_data(large_simulation.truth)[voxel_indices])


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_gifti(volumes, intent="time series"):
    """Return an image with one data array for each row of `volumes`, of shape (volume_count, vertex_count)."""
    return gifti.GiftiImage(darrays=[gifti.GiftiDataArray(volume.copy(), intent) for volume in volumes])


def assert_denoised(cleaned_series, surface_run):
    """Assert that `cleaned_series` has a zero medial wall, retains the neural signal and has less error."""
    np.testing.assert_array_equal(cleaned_series[:MEDIAL_WALL_VERTEX_COUNT], 0)
    cleaned, original, truth = (
        detrend_series(series[MEDIAL_WALL_VERTEX_COUNT:])
        for series in (cleaned_series, surface_run.series, surface_run.truth)
    )
    retention = (cleaned * truth).sum() / (original * truth).sum()
    assert retention > 0.9
    assert (cleaned - truth).var() < 0.95 * (original - truth).var()


@pytest.mark.parametrize("options", [[], ["--surface", "mesh.surf.gii"]])
def test_cifti_retains_axes_and_signal(surface_run, options):
    save_image(surface_run.mesh, Path("mesh.surf.gii"))
    cortex_axis = cifti2.BrainModelAxis.from_surface(np.arange(VERTEX_COUNT - 27), VERTEX_COUNT, "CortexLeft")
    thalamus_axis = cifti2.BrainModelAxis.from_mask(np.ones((3, 3, 3)), "ThalamusLeft", np.eye(4))
    brain_axis = cortex_axis + thalamus_axis
    time_axis = cifti2.SeriesAxis(4, 2, VOLUME_COUNT)
    input_path = save_image(cifti2.Cifti2Image(surface_run.series.T, (time_axis, brain_axis)), Path("a.dtseries.nii"))
    run_cli("denoise", input_path, "b.dtseries.nii", "--report", *options)

    cleaned = nib.load("b.dtseries.nii")
    assert cleaned.header.get_axis(0) == time_axis
    assert cleaned.header.get_axis(1) == brain_axis
    assert cleaned.nifti_header["intent_code"] == DENSE_SERIES_INTENT_CODE
    assert_denoised(get_data(cleaned).T, surface_run)
    assert nib.load("b_components.dscalar.nii").header.get_axis(1) == brain_axis
    fitted_count = read_sidecar("b")["VoxelsFitted"]
    assert f"within a mask estimated from the data ({fitted_count:,} locations)" in Path("b_report.html").read_text()

    run_cli("apply", input_path, "b", "c.dtseries.nii")
    assert Path("c.dtseries.nii").read_bytes() == Path("b.dtseries.nii").read_bytes()


@pytest.mark.parametrize("is_single_array", [False, True])
def test_gifti_retains_layout_and_metadata(surface_run, is_single_array):
    arrays = [surface_run.series] if is_single_array else surface_run.series.T
    data_arrays = [gifti.GiftiDataArray(array, "time series", meta={"TimeStep": "2000"}) for array in arrays]
    image = gifti.GiftiImage(darrays=data_arrays, meta=gifti.GiftiMetaData(AnatomicalStructurePrimary="CortexLeft"))
    input_path = save_image(image, Path("a.func.gii"))
    mesh_path = save_image(surface_run.mesh, Path("mesh.surf.gii"))
    cleaned = fmri_tcca.denoise(input_path, "b.func.gii", surface=mesh_path, method="spatial").cleaned
    assert len(cleaned.darrays) == len(data_arrays)
    assert cleaned.meta["AnatomicalStructurePrimary"] == "CortexLeft"
    assert_denoised(np.column_stack([data_array.data for data_array in cleaned.darrays]), surface_run)

    image_with_tr = gifti.GiftiImage(darrays=data_arrays, meta=gifti.GiftiMetaData(TimeStep="2000"))
    assert fmri_tcca.denoise(image_with_tr, tr=1.5).cleaned.meta["TimeStep"] == "1500"

    assert "--surface" in run_cli("denoise", input_path, "c.func.gii", "--method", "spatial", status=3)
    assert ".func.gii" in run_cli("denoise", input_path, "c.nii.gz", status=4)


def test_parcellated_cifti_retains_signal(surface_run):
    parcel_vertices = np.arange(MEDIAL_WALL_VERTEX_COUNT, 1980).reshape(50, -1)
    brain_models = [
        (str(index), cifti2.BrainModelAxis.from_surface(vertices, VERTEX_COUNT, "CortexLeft"))
        for index, vertices in enumerate(parcel_vertices)
    ]
    parcel_axis = cifti2.ParcelsAxis.from_brain_models(brain_models)
    series = surface_run.series[parcel_vertices].mean(1)
    truth = surface_run.truth[parcel_vertices].mean(1)
    image = cifti2.Cifti2Image(series.T, (cifti2.SeriesAxis(0, 2, VOLUME_COUNT), parcel_axis))
    cleaned = fmri_tcca.denoise(image, "b.ptseries.nii").cleaned
    assert cleaned.header.get_axis(1) == parcel_axis
    assert Path("b_components.pscalar.nii").exists()
    retention = (detrend_series(get_data(cleaned).T) * truth).sum() / (detrend_series(series) * truth).sum()
    assert retention > 0.85


def test_audit_measures_retention_on_surface(surface_run):
    image = make_gifti(surface_run.series.T, intent="none")
    mesh_path = save_image(surface_run.mesh, Path("mesh.surf.gii"))
    for surface in (None, mesh_path):
        retentions = fmri_tcca.audit(image, tr=2, surface=surface)["survival"]
        assert min(retentions.values()) > 0.88
    assert fmri_tcca.audit(image, tr=2, high_pass=30)["survival"]["slow"] < 0.5


def test_inferred_fsaverage5_mesh_retains_signal(large_simulation):
    """The mesh is inferred from the vertex count, so it is wrong for permuted vertices; that must remove no signal."""
    points = nib.load(fetch_surf_fsaverage("fsaverage5")["sphere_left"]).agg_data("pointset")
    rng = np.random.default_rng(0)
    network_maps = np.sin(points @ rng.normal(0, 0.06, (3, 10)))
    truth = network_maps @ large_simulation.network_courses.T
    series = (100 + truth + rng.standard_normal(truth.shape)).astype("f4")
    truth_sum_of_squares = (detrend_series(truth) ** 2).sum()
    for vertex_order, is_smooth in ((slice(None), True), (rng.permutation(len(series)), False)):
        result = fmri_tcca.denoise(make_gifti(series[vertex_order].T), tr=2)
        assert (np.nanmax(result.metrics["smoothness"]) > 0.8) == is_smooth
        assert (result.cleaned.agg_data() * truth[vertex_order]).sum() > 0.95 * truth_sum_of_squares


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_chunked_cifti_matches_gifti_and_nibabel(surface_run, monkeypatch, dtype):
    """Chunked reading gives the values of the GIFTI path, and chunked writing gives the bytes of nibabel."""
    monkeypatch.setattr(reader, "CHUNK_VALUE_COUNT", VOLUME_COUNT * 17)
    time_axis = cifti2.SeriesAxis(0, 2, VOLUME_COUNT)
    brain_axis = cifti2.BrainModelAxis.from_mask(np.ones(VERTEX_COUNT), "CortexLeft")
    image = cifti2.Cifti2Image(surface_run.series.T, (time_axis, brain_axis), dtype=dtype)
    input_path = save_image(image, Path("a.dtseries.nii"))

    gifti_result = fmri_tcca.denoise(make_gifti(get_data(input_path)), tr=2, dummy_scans=3)
    in_memory_result = fmri_tcca.denoise(input_path, dummy_scans=3)
    np.testing.assert_allclose(get_data(in_memory_result.cleaned), gifti_result.cleaned.agg_data().T, atol=1e-3)

    output_paths = fmri_tcca.denoise(input_path, "b.dtseries.nii", dummy_scans=3).files
    for file_type in ("cleaned", "components", "mask"):
        assert output_paths[file_type].read_bytes() == getattr(in_memory_result, file_type).to_bytes()
