"""Draw the manual's figures from simulated runs. The screenshots of the report require Chromium."""

import shutil
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from playwright.sync_api import sync_playwright

import fmri_tcca
from fmri_tcca.parameters import ARTEFACTS

ROOT = Path(__file__).parent.parent
SHAPE = (40, 48, 34)


def show_slice(axes, background, overlay, limit):
    """Draw `overlay` on `background`, with a colour range of ±`limit`. Values near zero are transparent."""
    axes.imshow(background.T, cmap="gray", origin="lower")
    opacity = np.clip(abs(overlay.T) / limit * 1.5, 0, 1)
    axes_image = axes.imshow(overlay.T, cmap="coolwarm", vmin=-limit, vmax=limit, alpha=opacity, origin="lower")
    axes.set(xticks=[], yticks=[])
    return axes_image


def plot_before_and_after():
    """Plot a strongly affected volume minus the mean image, and the carpet plot, before and after denoising."""
    run = fmri_tcca.simulate(seed=3, shape=SHAPE, movement=2, volumes=150, thermal_noise=0.6)
    before, after = run.bold.get_fdata(), fmri_tcca.denoise(run.bold).cleaned.get_fdata()
    mean_image = before.mean(3, keepdims=True)
    brain_mask = run.mask.get_fdata() > 0
    middle_slice = SHAPE[2] // 2
    series = {"Before": before - mean_image, "After": after - mean_image, "Removed": before - after}
    volume = np.argsort(series["Removed"][brain_mask].std(0))[-8]
    figure, axes = plt.subplots(2, 3, figsize=(9, 4.8), height_ratios=[3, 1], layout="constrained")
    for (title, values), (map_axes, carpet_axes) in zip(series.items(), axes.T):
        percent = 100 * values / mean_image[brain_mask].mean()
        axes_image = show_slice(map_axes, mean_image[:, :, middle_slice, 0], percent[:, :, middle_slice, volume], 8)
        map_axes.set_title(title)
        carpet_axes.imshow(
            percent[brain_mask][::120], cmap="gray", vmin=-4, vmax=4, aspect="auto", interpolation="none"
        )
        carpet_axes.set(xlabel="volume", yticks=[])
    axes[1, 0].set_ylabel("voxels")
    figure.colorbar(axes_image, ax=axes[0], label=f"volume {volume} minus the mean, %")
    figure.savefig(ROOT / "docs" / "before-after.png", dpi=90)


def plot_artefacts():
    """Plot the map and the time course of the component that best matches each simulated artefact."""
    figure, axes = plt.subplots(4, 5, figsize=(11, 5.6), height_ratios=[3, 1, 3, 1], layout="constrained")
    simulation_options = {"seed": 5, "shape": SHAPE, "volumes": 150, "tr": 1.2, "movement": 0, "scalp": True}
    baseline = fmri_tcca.simulate(**simulation_options).bold.get_fdata()
    for artefact_name, map_axes, time_axes in zip(ARTEFACTS, axes[::2].flat, axes[1::2].flat):
        run = fmri_tcca.simulate(artefacts=[artefact_name], **simulation_options)
        result = fmri_tcca.denoise(run.bold)
        injected = (run.bold.get_fdata() - baseline).reshape(-1, 150)[::7]
        component_index = np.linalg.norm(injected @ result.mixing, axis=0).argmax()
        component_map = result.components.get_fdata()[..., component_index]
        slice_index = (component_map**2).sum((1, 2))[8:-8].argmax() + 8
        show_slice(
            map_axes,
            baseline[slice_index].mean(-1),
            component_map[slice_index],
            np.quantile(abs(component_map[slice_index]), 0.99),
        )
        map_axes.set_title(f"{artefact_name}: “{result.metrics['reason'][component_index]}”")
        time_axes.plot(result.mixing[:, component_index], linewidth=0.7, color="#0b62b8")
        time_axes.axis("off")
    figure.savefig(ROOT / "docs" / "artefacts.png", dpi=80)


def capture_report():
    """Save screenshots of the sample run's report."""
    tables = {"events": ROOT / "data" / "sample_events.tsv", "motion": ROOT / "data" / "sample_motion.par"}
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        result = fmri_tcca.denoise(ROOT / "data" / "sample.nii.gz", Path(directory) / "a.nii", report=True, **tables)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(result.files["report"].as_uri())
        page.wait_for_selector("body.ready")
        page.add_style_tag(content="footer { display: none } .review { max-height: 830px; overflow: hidden }")
        page.locator("#tracks").screenshot(path=ROOT / "docs" / "report-time.png")
        page.locator(".review").screenshot(path=ROOT / "docs" / "report-component.png")


if __name__ == "__main__":
    plot_before_and_after()
    plot_artefacts()
    capture_report()
