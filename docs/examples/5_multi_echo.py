"""
Denoise a multi-echo run
========================

A BOLD change is proportional to the echo time, and most artefacts are not. With the echoes, `denoise` uses this
difference to classify the components.
"""

import matplotlib.pyplot as plt
import pandas as pd

import fmri_tcca

echo_times_s = [0.014, 0.033, 0.052]
run = fmri_tcca.simulate(seed=5, shape=(32, 38, 28), volumes=150, movement=3, echo_times=echo_times_s)
combined = fmri_tcca.combine(run.echoes, echo_times=echo_times_s)
result = fmri_tcca.denoise(combined.bold, echoes=run.echoes, echo_times=echo_times_s)
print(result)

# %%
# The plots show the five strongest components of each label, relative to their amplitude at the last echo. The dashed
# line is proportional to the echo time.

metrics = pd.DataFrame(result.metrics).dropna(subset="echo_1_amplitude")
echo_times_ms = [1000 * echo_time_s for echo_time_s in echo_times_s]
figure, all_axes = plt.subplots(1, 2, sharey=True, figsize=(8, 3.5), layout="constrained")
for axes, label in zip(all_axes, ("signal", "noise")):
    strongest = metrics[metrics["label"] == label].nlargest(5, "variance_share")
    amplitudes = strongest.filter(regex=r"echo_\d_amplitude").to_numpy(float)
    axes.plot(echo_times_ms, (amplitudes / amplitudes[:, -1:]).T, marker="o")
    axes.plot([0, echo_times_ms[-1]], [0, 1], "k--")
    axes.set(title=f"Labelled {label}", xlabel="Echo time (ms)")
all_axes[0].set_ylabel("Relative amplitude")
plt.show()
