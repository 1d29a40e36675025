"""The run report in Chromium and Firefox: its contents, its controls and the edit workflow."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, get_data, read_directory, run_cli, save_image
from nibabel import MGHImage, Nifti1Image
from nibabel.affines import apply_affine
from report.browsers import ChromiumDriver
from report.high_motion_run import CENSORED_VOLUMES, OUTLIER_VOLUME

import fmri_tcca
from fmri_tcca.method.classification.rules import RULES
from fmri_tcca.method.tuning import TUNING

UNSAFE_FILENAME = "<img src=x onerror=alert(1)> '$(a)'.nii.gz"


@pytest.fixture
def run_report(driver, report_directory):
    """Return a driver with the run report open."""
    driver.open_page(report_directory / "s1/func_report.html")
    return driver


@pytest.fixture(scope="module")
def partial_removal(tmp_path_factory):
    """Return a result, the index of a `stripes` component, and the path of a report in which its weight is 0.65."""
    input_path = ROOT / "data/sample.nii.gz"
    output_path = tmp_path_factory.mktemp("sample") / "a.nii"
    result = fmri_tcca.denoise(input_path, output_path)
    index = result.metrics["reason"].index("stripes")
    edits = result.edits | {"Weights": {str(index + 1): 0.65}}
    edited_result = fmri_tcca.apply(
        input_path, output_path.with_suffix(""), output_path, edits=edits, report=True, overwrite=True
    )
    return result, index, edited_result.files["report"]


def open_page(page, path):
    """Open the HTML file at `path`, and wait until its script has finished."""
    ChromiumDriver(page).open_page(path)


def get_apply_arguments(page):
    """Return the arguments of the `apply` command in the footer, without the program name."""
    return shlex.split(page.text_content("#command"))[1:]


def toggle_labels(page, *numbers):
    """Toggle the label of each component in `numbers`."""
    for number in numbers:
        select_component(page, number)
        page.click("#flip")


def select_component(page, number):
    """Click the row of component `number`, and check that the detail panel shows it."""
    page.click(f"#list tr[data-number='{number}']")
    assert page.inner_text("#name") == f"Component {number}"


def get_visible_numbers(run_report):
    """Return the component numbers in the table, in row order."""
    return run_report.map_elements("#list tbody tr", "+element.dataset.number")


def get_selected_number(run_report):
    """Return the number of the component in the detail panel."""
    return int(run_report.get_text("#name").split()[1])


def test_run_report_shades_censored_and_outlier_volumes(run_report, study_directory):
    assert run_report.get_text("h1") == "s1/func.nii.gz"
    assert run_report.evaluate_script("document.title").startswith("s1/func.nii.gz")
    assert str(study_directory.parent) not in (study_directory / "s1/func_report.html").read_text()
    assert "20 of 72 volumes (28%) were censored" in run_report.get_text(".warning")
    assert "global signal, which is retained" in run_report.get_text("main")
    assert "censored volumes" in run_report.get_text("#tracks")
    assert "(outlier) volumes" in run_report.get_text("#tracks")
    for class_name, volumes in (("censored", CENSORED_VOLUMES), ("outlier", [OUTLIER_VOLUME])):
        is_shaded = "element.isPointInFill(new DOMPoint((100 * (volume + 0.5)) / 72, 10))"
        shaded_volumes = run_report.map_elements(
            f"#tracks .band.{class_name}", f"[...Array(72).keys()].filter((volume) => {is_shaded})"
        )
        assert shaded_volumes == [volumes] * 5
        assert run_report.map_elements(f"#traces .band.{class_name}", "1")


def test_detail_panel_shows_criteria_and_enlarges_map(partial_removal, driver):
    result, index, path = partial_removal
    driver.open_page(path)
    driver.click_element(f"#list tr[data-number='{index + 1}'] button")
    assert "65% of it is subtracted" in driver.get_text("#why")
    (rule,) = (rule for rule in RULES if rule.artefact_class == "stripes")
    metric = rule.primary_criterion.metric
    metric_value = result.metrics[metric.column][index]
    low, high = np.interp(TUNING.noise_scores, (0, 1), rule.primary_criterion.ramp)
    assert driver.get_text("#why").startswith("Classified as noise (stripe artefact), because its map has stripes")
    assert driver.get_texts("#grounds tbody tr:first-child > *") == [
        metric.title + metric.description,
        f"{metric_value:.2f}",
        f"Above {low:.3g} for removal; {high:.3g} for full removal",
        "yes",
    ]
    deciding_titles = driver.map_elements("#grounds tbody th", "element.firstChild.textContent")
    assert sorted(driver.get_texts("#figures .criterion dt")) == sorted(deciding_titles)
    initial_widths = driver.map_elements("#map-view canvas", "element.clientWidth")
    driver.click_element("#enlarge")
    assert (np.divide(driver.map_elements("#map-view canvas", "element.clientWidth"), initial_widths) > 1.5).all()
    driver.press_key("m")
    assert driver.map_elements("#map-view canvas", "element.clientWidth") == initial_widths


def test_only_navigation_shortcuts_work_in_menus(run_report):
    for use_control, is_typing in (
        (lambda: run_report.select_option("#sort", "number"), True),
        (lambda: run_report.select_option("#filter", "all"), True),
        (lambda: run_report.fill_input("#least", "0"), True),
        (lambda: run_report.click_element("#threshold"), False),
        (lambda: run_report.click_element("#reset"), False),  # the click disables this button
    ):
        use_control()
        number = get_selected_number(run_report)
        changes = run_report.get_text("#changes")
        run_report.press_key("f")
        assert (run_report.get_text("#changes") == changes) == is_typing
        run_report.press_key("j")
        run_report.press_key("ArrowRight")
        assert get_selected_number(run_report) == number + 2
        assert run_report.map_elements("#filter", "element.value") == ["all"]


def test_table_scroll_position_preserved_after_edit(run_report):
    run_report.set_window_width(800)
    run_report.select_option("#filter", "signal")
    numbers = get_visible_numbers(run_report)
    run_report.click_element(f"#list tr[data-number='{numbers[-2]}'] button")
    scroll_positions = run_report.map_elements(".list", "element.scrollTop")
    run_report.press_key("f")
    assert get_visible_numbers(run_report) == numbers
    assert run_report.map_elements(".list", "element.scrollTop") == scroll_positions != [0]
    assert "noise" in run_report.get_text("#list [aria-current=true]")
    run_report.press_key("j")
    assert get_selected_number(run_report) == numbers[-1]


def test_surface_report_omits_voxel_terms(small_simulation, driver, tmp_path):
    series = get_data(small_simulation.bold)[get_data(small_simulation.mask) > 0]
    image = save_image(MGHImage(series[:, None, None], np.eye(4)), tmp_path / "lh.mgz")
    driver.open_page(fmri_tcca.denoise(image, tmp_path / "out.mgz", tr=2, report=True).files["report"])
    assert "locations fitted" in driver.get_text("main")
    assert "voxel" not in driver.get_text("main")


def test_incomplete_mask_shows_coverage_warning(small_simulation, small_result, driver, tmp_path):
    mask = get_data(small_result.mask) > 0
    mask[tuple(np.argwhere(get_data(small_simulation.mask) > 0)[::8].T)] = False
    result = fmri_tcca.denoise(small_simulation.bold, tmp_path / "a.nii", mask=mask, report=True)
    assert 0.86 < result.sidecar["BrainCovered"] < 0.89
    driver.open_page(result.files["report"])
    assert "The mask excludes" in driver.get_text(".warning")
    assert "No warnings" not in driver.get_text("#verdict")
    assert "The mask" not in " ".join(small_result.sidecar["Warnings"])


def test_edits_persist_and_command_is_idempotent(bold_path, page, tmp_path, monkeypatch):
    result = fmri_tcca.denoise(bold_path.rename(UNSAFE_FILENAME), "out.nii.gz", report=True)
    labels = result.metrics["label"]
    signal_number = labels.index("signal") + 1
    noise_number = labels.index("noise") + 1
    expected = get_data(fmri_tcca.apply(UNSAFE_FILENAME, "out", noise=[signal_number], keep=[noise_number]).cleaned)
    open_page(page, "out_report.html")
    assert page.inner_text("h1") == UNSAFE_FILENAME
    for number in (signal_number, noise_number, len(labels)):
        select_component(page, number)
        page.keyboard.press("f")
    page.keyboard.press("u")
    open_page(page, "out_report.html")
    page.select_option("#filter", "changed")
    assert sorted(get_visible_numbers(ChromiumDriver(page))) == sorted([signal_number, noise_number])
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("saved.txt")
    assert (get_data(fmri_tcca.apply(UNSAFE_FILENAME, "out", labels="saved.txt").cleaned) == expected).all()
    page.click("#copy")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))[1:]
    Path("other_directory").mkdir()
    monkeypatch.chdir("other_directory")
    for _ in range(2):
        run_cli(*command)
        assert (get_data(Path("../out.nii.gz")) == expected).all()
    open_page(page, "../out_report.html")
    assert page.inner_text("#changes") == "0 changed"
    assert "classification of 2 components was changed manually" in page.inner_text("#methods")


def test_run_report_shows_metrics_and_fits_mobile(bold_path, page):
    result = fmri_tcca.denoise(bold_path, "out.nii.gz", report=True)
    sidecar = json.loads(Path("out.json").read_text())
    labels = result.metrics["label"]
    open_page(page, "out_report.html")
    assert f"{labels.count('noise')} of {len(labels)}" in page.inner_text("#verdict")
    assert page.inner_text("#variance") == f"{sidecar['VarianceRemoved']:.0%}"
    assert page.inner_text("#freedom") == f"{sidecar['DegreesOfFreedomRemoved']:.1f}"
    page.select_option("#sort", "variance")
    row_indices = np.array(get_visible_numbers(ChromiumDriver(page))) - 1
    variance_fractions = np.array(result.metrics["variance_share"])[row_indices]
    assert len(variance_fractions) == len(labels)
    assert (np.diff(variance_fractions) < 0.0002).all()
    page.locator("h1").click()
    page.keyboard.press("j")
    number = get_visible_numbers(ChromiumDriver(page))[1]
    assert page.inner_text("#name") == f"Component {number}"
    assert f"{result.metrics['autocorrelation'][number - 1]:.2f}" in page.inner_text("#figures")
    page.select_option("#filter", "noise")
    assert sorted(get_visible_numbers(ChromiumDriver(page))) == sidecar["NoiseComponents"]
    page.set_viewport_size({"width": 380, "height": 700})
    page.wait_for_function("document.documentElement.scrollWidth <= 380")


def test_report_size_bounded_with_200_components(tmp_path):
    run = fmri_tcca.simulate(shape=(24, 28, 20), volumes=1100, tr=0.8)
    report_path = fmri_tcca.denoise(run.bold, tmp_path / "a.nii", components=200, report=True).files["report"]
    assert report_path.stat().st_size < 5e6


def test_report_failure_preserves_output_image(bold_path, small_result, monkeypatch):
    monkeypatch.setattr("fmri_tcca.report.run_report.build_component_entries", lambda *_: 1 / 0)
    assert "The report failed" in run_cli("denoise", bold_path, "out.nii", "--report")
    assert (get_data(Path("out.nii")) == get_data(small_result.cleaned)).all()
    assert not list(Path().glob("*report*"))


def test_applied_edits_rebase_and_support_undo(bold_path, page):
    fmri_tcca.denoise(bold_path, "out/a.nii", report=True)
    automatic_outputs = read_directory(Path("out"))
    open_page(page, "out/a_report.html")
    toggle_labels(page, 1, 2)
    run_cli(*get_apply_arguments(page))
    toggle_labels(page, 3)  # on the stale page, before it is reloaded
    open_page(page, "out/a_report.html")
    assert page.inner_text("#changes") == "1 changed"
    page.click("#undo")
    page.click("#undo")
    run_cli(*get_apply_arguments(page))
    assert list(json.loads(Path("out/a_edits.json").read_text())["Weights"]) == ["1"]
    open_page(page, "out/a_report.html")
    run_cli("apply", bold_path, "out/a", "out/a.nii", "--overwrite", "--discard-edits")
    open_page(page, "out/a_report.html")
    assert page.inner_text("#changes") == "0 changed"
    assert read_directory(Path("out")) == automatic_outputs


def test_partial_weight_restored_by_toggle_and_reset(bold_path, page):
    edits = fmri_tcca.denoise(bold_path, "a.nii").edits | {"Weights": {"1": 0.05}}
    fmri_tcca.apply(bold_path, "a", "a.nii", edits=edits, report=True, overwrite=True)
    open_page(page, "a_report.html")
    toggle_labels(page, 1, 1)
    assert page.inner_text("#label") == "✕ noise 5%"
    assert json.loads(get_apply_arguments(page)[-1]) == edits
    page.click("#reset")
    run_cli(*get_apply_arguments(page))
    sidecar = json.loads(Path("a.json").read_text())
    assert sidecar["Weights"] == sidecar["AutomaticWeights"]


def test_edits_shared_between_tabs_only(bold_path, page):
    for name in ("out/a.nii", "out/b.nii"):
        fmri_tcca.denoise(bold_path, name, report=True)
    shutil.copytree("out", "output copy")
    original_outputs = read_directory(Path("out"))
    second_page = page.context.new_page()
    for tab in (page, second_page):
        open_page(tab, "out/a_report.html")
    toggle_labels(page, 1)
    second_page.wait_for_function("document.getElementById('changes').textContent == '1 changed'")
    toggle_labels(second_page, 2)
    open_page(page, "out/a_report.html")
    assert list(json.loads(get_apply_arguments(page)[-1])["Weights"]) == ["1", "2"]
    for report_path in ("out/b_report.html", "output copy/a_report.html"):
        open_page(page, report_path)
        assert page.inner_text("#changes") == "0 changed"
    toggle_labels(page, 3)
    run_cli(*get_apply_arguments(page))
    assert read_directory(Path("out")) == original_outputs
    assert list(json.loads(Path("output copy/a_edits.json").read_text())["Weights"]) == ["3"]


def test_saved_labels_rejected_for_different_fit(bold_path, page):
    fmri_tcca.denoise(bold_path, "a.nii", report=True)
    fmri_tcca.denoise(bold_path, "b.nii", method="spatial")
    open_page(page, "a_report.html")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("saved.txt")
    assert "another run or fit" in run_cli("apply", bold_path, "b", "c.nii", "--labels", "saved.txt", status=3)


def test_summary_shows_motion_and_censoring_threshold(run_report):
    assert run_report.get_texts("#max-displacement > *") == ["maximum displacement, at volume 10", "1.00 mm"]
    assert "censored above 0.5 mm" in run_report.get_texts("#tracks text")


def test_summary_separates_components_from_filters(bold_path, driver):
    result = fmri_tcca.denoise(bold_path, "out.nii", low_pass=0.15, global_signal=True, report=True)
    driver.open_page(result.files["report"])
    rows = driver.map_elements("#contributions tr:has(td)", "[...element.cells].map((cell) => cell.textContent)")
    titles, percentages, counts = zip(*((title, float(text[:-1]), float(count)) for title, text, count in rows))
    assert titles[0] == "Noise components and spikes"
    assert titles[-2:] == ("Temporal filtering and global signal regression", "All steps")
    assert 0 < percentages[0] < percentages[-2]
    assert counts[-2] > 28  # the cosines above the cutoff
    assert sum(percentages[:-1]) == pytest.approx(percentages[-1], abs=1.5)
    assert sum(counts[:-1]) == pytest.approx(counts[-1], abs=0.15)


def test_spike_names_volume_and_pending_edit_reaches_methods(bold_path, driver):
    result = fmri_tcca.denoise(bold_path, "out.nii", dummy_scans=2, method="spatial", report=True)
    index = result.metrics["reason"].index("spike")
    driver.open_page(result.files["report"])
    driver.click_element(f"#list tr[data-number='{index + 1}'] button")
    assert f"volume {abs(result.mixing[:, index]).argmax()} " in driver.get_text("#why")
    assert "numbered by the smoothness" in driver.get_text("#ranking-note")
    assert driver.get_text("#ranking b") == "Smoothness"
    assert "pending" not in driver.get_text("#methods")
    driver.click_element("#flip")
    assert "changes to 1 component are pending" in driver.get_text("#methods")


def test_cursor_gives_file_indices_and_millimetres(small_simulation, driver, tmp_path):
    """The file's axes are inferior, left and anterior. The spike's map peaks at a known voxel of the file."""
    reoriented = small_simulation.bold.as_reoriented([[1, -1], [2, 1], [0, -1]])
    data = get_data(reoriented)
    data[4:7, 3:6, 9:12, 30] += 150
    data[5, 4, 10, 30] += 50
    result = fmri_tcca.denoise(Nifti1Image(data, reoriented.affine), tmp_path / "a.nii", tr=2, report=True)
    driver.open_page(result.files["report"])
    driver.click_element(f"#list tr[data-number='{abs(result.mixing[30]).argmax() + 1}'] button")
    numbers = list(map(float, re.findall(r"-?[\d.]+", driver.get_text("#map-view .cursor"))))
    assert numbers[:3] == [5, 4, 10]
    assert numbers[3:] == pytest.approx(apply_affine(reoriented.affine, [5, 4, 10]), abs=0.06)


def test_echo_plot_shows_measured_amplitudes(driver, tmp_path):
    times_s = [0.013, 0.031, 0.049]
    run = fmri_tcca.simulate(seed=1, shape=(16, 18, 14), volumes=80, echo_times=times_s, artefacts=["coil"])
    fmri_tcca.denoise(run.bold, tmp_path / "a.nii", echoes=run.echoes, echo_times=times_s)
    result = fmri_tcca.apply(run.bold, tmp_path / "a", tmp_path / "b.nii", report=True)
    amplitudes = np.column_stack([result.metrics[f"echo_{number}_amplitude"] for number in (1, 2, 3)])
    strengths, is_noise = np.nan_to_num(result.metrics["strength"]), np.array(result.metrics["weight"]) > 0
    noise_index, signal_index = (strengths * is_noise).argmax(), (strengths * ~is_noise).argmax()
    np.testing.assert_allclose(amplitudes[noise_index], amplitudes[noise_index].mean(), rtol=0.15)
    np.testing.assert_allclose(amplitudes[signal_index] / amplitudes[signal_index, 1], [13 / 31, 1, 49 / 31], atol=0.1)

    driver.open_page(result.files["report"])
    driver.click_element(f"#list tr[data-number='{signal_index + 1}'] button")
    (path_data,) = driver.map_elements("#echo-plot .markers", "element.getAttribute('d')")
    heights = np.array(re.findall(r" ([\d.]+)v", path_data), float)
    assert np.corrcoef(heights, amplitudes[signal_index])[0, 1] < -0.999
    assert "S0 power ratio" in driver.get_texts("#figures dt")


def test_connectome_shown_before_and_after(small_simulation, driver, tmp_path):
    labels = (1 + np.indices((14, 16, 12))[1] // 6) * get_data(small_simulation.mask)
    atlas = Nifti1Image(labels, small_simulation.bold.affine)
    result = fmri_tcca.denoise(small_simulation.bold, tmp_path / "a.nii", atlas=atlas, global_signal=True, report=True)
    driver.open_page(result.files["report"])
    colours = driver.map_elements("#matrices canvas", "[...element.getContext('2d').getImageData(2, 0, 1, 1).data]")
    correlations = [result.connectome.input_correlations[0, 2], result.connectivity.iloc[0, 2]]
    expected_reds = np.interp(correlations, [-1, 0, 1], [33, 247, 178])
    assert [colour[0] for colour in colours] == pytest.approx(expected_reds, abs=2)


def test_undo_between_command_and_reload_is_retained(bold_path, driver):
    fmri_tcca.denoise(bold_path, "out/a.nii", report=True)
    driver.open_page("out/a_report.html")
    assert "then reload the page" in driver.get_text("#instruction")
    driver.click_element("#flip")
    run_cli(*shlex.split(driver.get_text("#command"))[1:])
    driver.click_element("#undo")
    driver.open_page("out/a_report.html")
    assert driver.get_text("#changes") == "1 changed"
    assert json.loads(shlex.split(driver.get_text("#command"))[-1])["Weights"] == {}


@pytest.mark.parametrize(
    ("link", "target"), [("elsewhere/deep/link", "out"), ("elsewhere/a.html", "out/a_report.html")]
)
def test_command_works_through_symbolic_link(bold_path, driver, link, target):
    fmri_tcca.denoise(bold_path, "out/a.nii", report=True)
    Path(link).parent.mkdir(parents=True)
    Path(link).symlink_to(Path(target).absolute())
    driver.open_page(link if link.endswith(".html") else f"{link}/a_report.html")
    driver.click_element("#flip")
    run_cli(*shlex.split(driver.get_text("#command"))[1:])
    assert len(json.loads(Path("out/a_edits.json").read_text())["Weights"]) == 1


def test_command_works_for_served_page(bold_path, driver, monkeypatch):
    fmri_tcca.denoise(bold_path, "out dir/a.nii", report=True)
    server_command = [sys.executable, "-u", "-m", "http.server", "0", "--bind", "127.0.0.1"]
    with subprocess.Popen(server_command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            port = re.search(r"port (\d+)", server.stdout.readline())[1]
            driver.navigate_to(f"http://127.0.0.1:{port}/out%20dir/a_report.html")
            driver.wait_for_element("body.ready")
        finally:
            server.terminate()
    driver.click_element("#flip")
    command = shlex.split(driver.get_text("#command"))[1:]
    assert "in the directory of this page" in driver.get_text("#instruction")
    for directory in (".", "out dir"):
        monkeypatch.chdir(directory)
        run_cli(*command)
    assert len(json.loads(Path("a_edits.json").read_text())["Weights"]) == 1
    monkeypatch.chdir(bold_path.parent.parent)
    assert "Run the command in the directory that contains the report" in run_cli(*command, status=3)
