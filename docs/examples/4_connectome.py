"""
Compute a connectome
====================

This example computes the correlations between the parcels of an atlas in a simulated resting-state run with strong
head motion, and compares them with the correlations of the simulated neural signal.
"""

import matplotlib.pyplot as plt
import numpy as np
from nilearn import masking, signal

import fmri_tcca

run = fmri_tcca.simulate(seed=4, shape=(32, 38, 28), volumes=200, movement=3, task=False)

# %%
# A simulated brain has no atlas, so each parcel is the region in which one simulated network is strongest.

is_in_network = run.network_maps.max(1) > 0.3 * run.network_maps.max()
atlas = masking.unmask(np.where(is_in_network, run.network_maps.argmax(1) + 1, 0).astype("int32"), run.mask)

# %%
# With `atlas`, the result has the parcels' time series and their correlations.

result = fmri_tcca.denoise(run.bold, atlas=atlas, high_pass=0.008)
print(result.connectivity.round(2))

# %%
# The other two matrices use the same parcels and a cosine high-pass filter with the same cutoff.

parcel_labels = result.parcels.get_fdata()


def compute_connectivity(bold):
    data = bold.get_fdata()
    series = np.column_stack([data[parcel_labels == label].mean(0) for label in result.sidecar["Parcels"]["Labels"]])
    filtered = signal.clean(series, filter="cosine", high_pass=0.008, t_r=2, standardize="zscore_sample")
    return np.corrcoef(filtered.T)


truth = compute_connectivity(run.truth)
matrices = {"Before": compute_connectivity(run.bold), "After": result.connectivity.to_numpy(), "Neural signal": truth}
edges = np.triu_indices(len(truth), 1)
figure, all_axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
for axes, (title, matrix) in zip(all_axes, matrices.items()):
    error = np.sqrt(np.nanmean((matrix - truth)[edges] ** 2))
    axes_image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
    axes.set(title=f"{title}\nRMS error {error:.2f}", xlabel="Parcel", xticks=[], yticks=[])
figure.colorbar(axes_image, ax=all_axes, label="Correlation")
plt.show()
