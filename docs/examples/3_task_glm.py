"""
Fit a task GLM
==============

This example fits nilearn's first-level model to a simulated block design, before and after denoising.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from nilearn import image, plotting
from nilearn.glm.first_level import FirstLevelModel

import fmri_tcca

run = fmri_tcca.simulate(seed=2, shape=(32, 38, 28), volumes=150, movement=3)
events = pd.DataFrame(run.events, columns=["onset", "duration", "trial_type"])
result = fmri_tcca.denoise(run.bold, events=events)

# %%
# The model of a denoised run requires two items from its confounds table. The `tcca_freedom` columns account for the
# degrees of freedom that denoising removed, and `keep` selects the usable volumes.

condition = events["trial_type"][0]
model = FirstLevelModel(t_r=2, high_pass=1 / 150, smoothing_fwhm=6)
z_maps = {"Before": model.fit(run.bold, events).compute_contrast(condition)}
model.fit(
    result.cleaned,
    events,
    result.confounds.filter(like="tcca_freedom"),
    sample_masks=np.flatnonzero(result.confounds["keep"]),
)
z_maps["After"] = model.compute_contrast(condition)

# %%
# Both maps have the threshold z = 3.09, and the same colour scale.

z_threshold = 3.09
for title, z_map in z_maps.items():
    active_count = np.count_nonzero(z_map.get_fdata() > z_threshold)
    plotting.plot_stat_map(
        z_map,
        bg_img=image.mean_img(run.bold),
        threshold=z_threshold,
        vmax=12,
        cut_coords=plotting.find_xyz_cut_coords(z_maps["After"], activation_threshold=z_threshold),
        title=f"{title}: {active_count} active voxels",
    )
plt.show()
