"""
Explore components by autocorrelation
=====================================

Temporal CCA ranks components by their autocorrelation, so it can find a block-design response without its onsets.
A high-pass filter removes the drift, which would otherwise rank first.
"""

import matplotlib.pyplot as plt
import numpy as np

import fmri_tcca

run = fmri_tcca.simulate(seed=1, shape=(32, 38, 28), volumes=180, movement=1)
cycle_s = run.events[1][0] - run.events[0][0]
result = fmri_tcca.decompose(run.bold, high_pass=2 * cycle_s, components=8)

# %%
# The simulated response is used only to check the result. The sign of a component is arbitrary.

response = run.network_courses[:, 0]
correlations = [np.corrcoef(time_course, response)[0, 1] for time_course in result.mixing.T]
task_index = np.argmax(np.abs(correlations))
print(f"Component {task_index + 1} has a correlation of {abs(correlations[task_index]):.2f} with the task response.")

# %%
# The task blocks are shaded.

times_s = np.arange(len(response)) * result.sidecar["RepetitionTime"]
figure, all_axes = plt.subplots(5, sharex=True, figsize=(7, 6), layout="constrained")
for index, axes in enumerate(all_axes):
    axes.plot(times_s, result.mixing[:, index], color="C1" if index == task_index else "C0")
    axes.set_title(f"Component {index + 1}: autocorrelation {result.metrics['autocorrelation'][index]:.2f}")
    axes.set_yticks([])
    for onset_s, duration_s, _ in run.events:
        axes.axvspan(onset_s, onset_s + duration_s, color="0.9")
all_axes[-1].set_xlabel("Time (s)")
plt.show()
