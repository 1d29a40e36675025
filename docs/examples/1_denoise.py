"""
Denoise a run and inspect the result
====================================

This example denoises a simulated run with strong head motion, and shows what was removed.
"""

import matplotlib.pyplot as plt
import pandas as pd
from nilearn import image, masking, plotting

import fmri_tcca

run = fmri_tcca.simulate(seed=3, shape=(32, 38, 28), volumes=150, movement=3)
result = fmri_tcca.denoise(run.bold)
print(result)

# %%
# A carpet plot has one row for each voxel. Artefacts appear as abrupt vertical bands.

before, after = (masking.apply_mask(bold, run.mask)[:, ::40] for bold in (run.bold, result.cleaned))
mean = before.mean(0)
changes = {"Before": before - mean, "After": after - mean, "Removed": before - after}
figure, all_axes = plt.subplots(3, sharex=True, figsize=(7, 5), layout="constrained")
for axes, (title, change) in zip(all_axes, changes.items()):
    carpet = axes.imshow((100 * change / mean).T, cmap="gray", vmin=-4, vmax=4, aspect="auto")
    axes.set(title=title, ylabel="Voxel", yticks=[])
all_axes[-1].set_xlabel("Volume")
figure.colorbar(carpet, ax=all_axes, label="Signal change (%)")
plt.show()

# %%
# The metrics table gives each component's label, its artefact class (`reason`) and the subtracted fraction (`weight`).

metrics = pd.DataFrame(result.metrics)
noise_metrics = metrics[metrics["label"] == "noise"].sort_values("variance_share", ascending=False)
print(noise_metrics[["component", "reason", "weight", "variance_share"]].head().to_string(index=False))

# %%
# This is the map of the strongest noise component.

strongest = noise_metrics.iloc[0]
plotting.plot_stat_map(
    image.index_img(result.components, strongest["component"] - 1),
    threshold=5,
    bg_img=image.mean_img(run.bold),
    title=f"Component {strongest['component']}: {strongest['reason']}",
)
plt.show()
