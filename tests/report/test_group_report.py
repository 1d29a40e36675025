"""The group report in Chromium and Firefox: filters, exclusions, links to run reports, layout and printing."""

import json
import re
import shlex
import shutil
from copy import replace
from pathlib import Path

import pytest
from helpers import make_motion_columns, run_cli, save_image, wait_until, write_table
from report.browsers import ChromiumDriver, FirefoxDriver, extract_font_sizes

import fmri_tcca
from fmri_tcca.io.tables.delimited import format_table
from fmri_tcca.report.group_report import GROUP_METRICS, GroupMetric, render_group_report
from fmri_tcca.study.group import collect_entries

UNSAFE_NAMES = ["__proto__", '<img src=x onerror=alert(1)> "a"\tb', "=1+1", "007"]  # in sort order
RUN_COUNT = 500
METRIC_COUNT = 18
MIN_FONT_SIZE_PT = 7.5


@pytest.fixture(scope="module")
def group_html(study_directory):
    """Return the HTML of a group report on `RUN_COUNT` runs.

    Run k has a mean displacement of k / 1000 mm (missing for k = 0), k degrees of freedom left,
    and k % 100 percent of its variance removed.
    """
    (template_entry,) = collect_entries(study_directory)
    names = UNSAFE_NAMES + [
        f"sub-{number:03}_ses-1_task-rest_run-1_bold" for number in range(len(UNSAFE_NAMES), RUN_COUNT)
    ]
    extra_metrics = {
        f"extra_{number}": GroupMetric(
            f"An additional metric with a long title, {number}", "A test.", lambda _: None, "2"
        )
        for number in range(METRIC_COUNT - len(GROUP_METRICS))
    }
    entries = []
    for number, name in enumerate(names):
        metric_values = {column: -0.25 if value is None else value for column, value in template_entry.values.items()}
        metric_values |= dict.fromkeys(extra_metrics, -0.25)
        metric_values |= {"mean_fd_mm": number / 1000 or None, "degrees_of_freedom_left": number}
        metric_values["variance_removed"] = number % 100 / 100
        flags = {"brain_covered": "Brain in the mask low. Check the mask."} if number == 0 else {}
        entries.append(replace(template_entry, name=name, values=metric_values, flags=flags, notes=[], status="done"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fmri_tcca.report.group_report.GROUP_METRICS", GROUP_METRICS | extra_metrics)
        return render_group_report(entries, 3.5, audit=None, qc_fc="no run was audited", methods=None)


@pytest.fixture
def report_directory(report_directory, group_html):
    """Add the group report to the shared `report_directory`."""
    (report_directory / "group.html").write_text(group_html)
    return report_directory


@pytest.fixture
def group_report(driver, report_directory):
    """Return a driver with the group report open."""
    driver.open_page(report_directory / "group.html")
    return driver


def get_filter_selector(title):
    """Return the CSS selector of the filter input of the column `title`."""
    return f"input[aria-label='Filter by {title}']"


def count_matching_runs(group_report):
    """Return the number of runs that match the filters."""
    return int(group_report.get_text("#active-filters").split()[0])


def test_group_report_filters_and_links_1000_runs(bold_path, page):
    run_cli("batch", bold_path, "--out-dir", "study", "--report")
    (report_path,) = Path("study").rglob("*_report.html")
    sidecar_path = Path(str(report_path).replace("_report.html", ".json"))
    sidecar = json.loads(sidecar_path.read_text())
    metrics_path = Path("study", sidecar["Files"]["metrics"])
    for subject in range(999):
        overrides = {"VarianceRemoved": 0.99} if subject == 432 else {}
        Path(f"study/sub-{subject}_desc-tcca_bold.json").write_text(json.dumps(sidecar | overrides))
        Path(f"study/sub-{subject}_desc-tcca_bold_metrics.tsv").hardlink_to(metrics_path)
    run_cli("group", "study")
    assert Path("study/group.html").stat().st_size < 1.2e6
    ChromiumDriver(page).open_page("study/group.html")
    assert "of 1000" in page.inner_text("#verdict")
    page.select_option("#filter", "flagged")
    assert page.locator("#runs tbody tr").count() == 1
    assert "sub-432" in page.inner_text("#runs tbody")
    page.select_option("#filter", "all")
    page.locator("#runs thead input").first.fill(sidecar_path.stem[:4])
    page.click("#runs tbody a")
    page.click("#back")
    page.wait_for_url("**/group.html")


def test_edit_persists_and_reaches_group_report(bold_path, firefox, download_directory):
    driver = FirefoxDriver(firefox, download_directory)
    driver.set_window_width(1280)
    result = fmri_tcca.denoise(bold_path, "out/a.nii.gz", report=True)
    driver.open_page("out/a_report.html")
    assert firefox.find_element("id", "variance").text == f"{result.sidecar['VarianceRemoved']:.0%}"

    component_number = int(firefox.find_element("id", "name").text.split()[1])
    firefox.find_element("id", "flip").send_keys("f")
    driver.open_page("out/a_report.html")
    command = shlex.split(driver.get_text("#command"))
    expected_weight = 0 if component_number in result.sidecar["NoiseComponents"] else 1
    assert json.loads(command[-1])["Weights"] == {str(component_number): expected_weight}

    run_cli(*command[1:])
    run_cli("group", "out")
    driver.open_page("out/group.html")
    assert firefox.find_element("id", "edited").text == "1"


def test_number_filter_parses_operators_and_percentages(group_report):
    for query, expected in {">=29%": 355, "> 29 %": 350, "≤29": 150, "=7%": 5, "7%": 5, ">": RUN_COUNT}.items():
        group_report.fill_input(get_filter_selector("Variance removed"), query)
        assert count_matching_runs(group_report) == expected, query
    group_report.fill_input(get_filter_selector("Variance removed"), ">invalid")
    assert len(group_report.get_texts("[aria-invalid=true]")) == 1
    group_report.fill_input(get_filter_selector("Mean displacement, mm"), "n/a")
    assert count_matching_runs(group_report) == 1


def test_filters_and_exclusions_persist_across_navigation(group_report):
    group_report.fill_input("#limit-mean_fd_mm", "0.49")
    group_report.fill_input(get_filter_selector("Run"), "sub-49")
    group_report.click_element("#runs tbody input")
    group_report.select_option("#filter", "left out")
    group_report.click_element("#runs thead button")
    names = group_report.get_texts("#runs tbody th")
    assert len(names) == 10
    group_report.click_element("#runs tbody a")
    group_report.wait_for_element("body.ready #review")
    for navigate in (group_report.navigate_back, group_report.reload_page):
        navigate()
        group_report.wait_for_element("body.ready #runs")
        assert group_report.get_texts("#runs tbody th") == names
        assert all(group_report.map_elements("#runs tbody input", "element.checked"))
        input_values = group_report.map_elements(
            f"#limit-mean_fd_mm, #filter, {get_filter_selector('Run')}", "element.value"
        )
        assert input_values == ["0.49", "left out", "sub-49"]
    group_report.click_and_confirm("#clear")
    group_report.wait_for_element("#runs:not(:has(tbody tr))")
    assert group_report.get_text("#left-out") == "Excluded: 0 of 500 runs."


def test_exclusion_download_lists_names_and_reasons(group_report):
    group_report.fill_input("#limit-mean_fd_mm", "0.498")
    group_report.fill_input("#limit-degrees_of_freedom_left", "3")
    group_report.click_element("#runs tbody tr:nth-child(4) input")
    for _ in range(2):
        group_report.click_element("#runs tbody tr:nth-child(1) input")
    group_report.click_element("#runs tbody tr:nth-child(3) input")
    assert group_report.get_texts("#runs tbody th")[:4] == UNSAFE_NAMES
    assert "despite a threshold: 1. Missing a thresholded metric: 1." in group_report.get_text("#left-out")
    expected_rows = [
        (UNSAFE_NAMES[0], "degrees of freedom left 0, under 3"),
        (UNSAFE_NAMES[1], "degrees of freedom left 1, under 3"),
        (UNSAFE_NAMES[3], "by hand"),
        ("sub-499_ses-1_task-rest_run-1_bold", "mean displacement 0.499 mm, over 0.498"),
    ]
    assert group_report.download_text("#save", "excluded.tsv") == format_table(["run", "reason"], expected_rows)


def test_name_column_sticky_in_narrow_viewport(group_report):
    group_report.set_window_width(500)
    assert group_report.map_elements(".study", "(element.scrollLeft = 600, element.scrollLeft)") == [600]
    left_edges = group_report.map_elements("#runs tr > :first-child", "element.getBoundingClientRect().left")
    assert all(0 < left < 30 for left in left_edges)
    assert group_report.evaluate_script("document.documentElement.scrollWidth <= innerWidth")


def test_plots_render_in_narrow_viewport(page, report_directory):
    driver = ChromiumDriver(page)
    driver.set_window_width(60)
    for name in ("group.html", "s1/func_report.html"):
        driver.open_page(report_directory / name)
        driver.wait_for_element(".plot text")


def test_printed_fonts_exceed_minimum_size(group_report, report_directory):
    group_report.fill_input(get_filter_selector("Run"), "sub-00")
    assert len(group_report.get_texts("#runs thead th")) == 2 + METRIC_COUNT
    assert min(extract_font_sizes(group_report.print_pdf())) > MIN_FONT_SIZE_PT
    group_report.open_page(report_directory / "s1/func_report.html")
    assert min(extract_font_sizes(group_report.print_pdf())) > MIN_FONT_SIZE_PT


def test_printed_table_complete_without_overlap(page, report_directory):
    driver = ChromiumDriver(page)
    driver.open_page(report_directory / "group.html")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    table, plots = (page.locator(selector).bounding_box() for selector in ("#runs", "#plots"))
    assert len(driver.get_texts("#runs tbody th")) == RUN_COUNT
    assert table["y"] + table["height"] < plots["y"]


@pytest.fixture(scope="module")
def bids_directory(small_simulation, tmp_path_factory):
    """Return a dataset, and in its directory `out` an audited study in which participant 3 failed."""
    root = tmp_path_factory.mktemp("bids")
    for number in (2, 3, 10):
        prefix = root / f"sub-{number}/func/sub-{number}_task-rest"
        save_image(small_simulation.bold.slicer[...], Path(f"{prefix}_space-MNI_desc-preproc_bold.nii"))
        motion_columns = make_motion_columns(small_simulation.motion * number / 5)
        write_table(Path(f"{prefix}_desc-confounds_timeseries.tsv"), motion_columns)
    (root / "sub-3/func/sub-3_task-rest_space-MNI_desc-preproc_bold.nii").write_text("corrupt")
    run_cli("bids", root, root / "out", "participant", "--report", "--audit", "--jobs", 1, status=1)
    return root


@pytest.fixture
def study_report(driver, bids_directory, tmp_path, monkeypatch):
    """Return a driver with the page that `bids` wrote open, in a copy of `bids_directory`."""
    monkeypatch.chdir(shutil.copytree(bids_directory, tmp_path / "copy"))
    driver.open_page("out/group.html")
    return driver


def test_failed_run_counted_and_excluded(study_report):
    assert "Denoised: 2 of 3 runs. Failed: 1." in " ".join(study_report.get_text("#verdict").split())
    assert study_report.get_text("h1") == "out"
    study_report.select_option("#filter", "kept")
    assert study_report.get_texts("#runs tbody th") == ["sub-2_task-rest", "sub-10_task-rest"]
    assert study_report.get_text("#shown") == "2 of 3 runs shown."
    assert study_report.get_text("#active-filters") == "2 matching included runs."
    assert study_report.map_elements("#active-filters", "element.closest('.screen')") == [None]
    study_report.fill_input(get_filter_selector("Run"), "sub-1")
    study_report.click_element("#clear-filters")
    assert study_report.get_text("#shown") == "3 of 3 runs shown."

    study_report.fill_input("#limit-mean_fd_mm", "0,3")
    rows = study_report.download_text("#save", "excluded.tsv").splitlines()[1:]
    assert rows[0] == "sub-3_task-rest\tfailed"
    assert re.fullmatch(r"sub-10_task-rest\tmean displacement 0.\d+ mm, over 0.3", rows[1])
    methods_text = study_report.get_text("#methods")
    assert "completed for 2 runs. 1 further run could not be processed." in methods_text
    assert (
        "1 was then excluded because of a mean framewise displacement above 0.3 mm (n = 1), leaving 1." in methods_text
    )
    study_report.click_element("#copy-methods")
    wait_until(lambda: study_report.get_text("#copy-methods") != "Copy text")


def test_exclusion_persists_after_fit_in_other_space(study_report, small_simulation):
    study_report.click_element("input[aria-label='Exclude sub-2_task-rest']")
    save_image(small_simulation.bold.slicer[1:], Path("sub-2/func/sub-2_task-rest_space-T1w_desc-preproc_bold.nii"))
    table = fmri_tcca.bids(".", "out", participants="2", overwrite=True)
    assert table.set_index("run")["output"]["sub-2_task-rest"] == "sub-2_task-rest_space-T1w_desc-tcca_bold"
    study_report.open_page("out/group.html")
    assert "sub-2_task-rest\tby hand" in study_report.download_text("#save", "excluded.tsv")


def test_edited_row_explains_audit_and_pending_edit(study_report):
    stem = "out/sub-2/func/sub-2_task-rest_space-MNI_desc-tcca_bold"
    fmri_tcca.apply(
        f"{stem.removeprefix('out/').replace('tcca', 'preproc')}.nii",
        stem,
        f"{stem}.nii.gz",
        noise=[1, 2],
        overwrite=True,
    )
    edits_path = Path("out/sub-2/func/sub-2_task-rest_desc-tcca_edits.json")
    edits_path.write_text(json.dumps(json.loads(edits_path.read_text()) | {"Weights": {}}))
    run_cli("group", "out")
    study_report.open_page("out/group.html")
    study_report.select_option("#filter", "edited")
    assert "refer to the automatic labels" in study_report.get_text("#runs .status")
    assert "To apply them, repeat the batch or bids command." in study_report.get_text("#runs .status")


def test_leading_columns_visible_and_defined(study_report):
    headers = study_report.map_elements(
        "#runs thead th",
        "[element.querySelector('button').textContent, element.title, element.getBoundingClientRect().right]",
    )
    titles, definitions, right_edges = zip(*headers)
    assert list(definitions) == study_report.get_texts("#definitions dd")
    assert all(definitions)
    for title in ("Mean displacement, mm", "Minimum signal retention", "Artefacts removed", "Sensitivity gain"):
        assert right_edges[titles.index(title)] < 1240


def test_scroll_position_restored_after_going_back(group_report):
    group_report.click_element("#runs tbody tr:nth-child(70) input")
    get_position = "[Math.round(scrollY), Math.round(document.querySelector('.study').scrollTop)]"
    position = group_report.evaluate_script(get_position)
    assert min(position) > 0
    group_report.evaluate_script("document.querySelector('#runs tbody tr:nth-child(70) a').click()")
    group_report.wait_for_element("body.ready #review")
    group_report.navigate_back()
    group_report.wait_for_element("body.ready #runs")
    assert group_report.evaluate_script(get_position) == position
