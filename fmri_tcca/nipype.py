"""A Nipype interface to `fmri-tcca denoise`. It requires the `nipype` extra."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nipype.interfaces.base import BaseInterfaceInputSpec, File, SimpleInterface, TraitedSpec, traits

import fmri_tcca
from fmri_tcca.io.paths import get_sidecar_path
from fmri_tcca.options import Option, OptionType, get_declared_options
from fmri_tcca.parameters import ExecutionOptions, Inputs, Settings
from fmri_tcca.study.image import get_output_name

TRAIT_FACTORIES: dict[OptionType, Callable[..., Any]] = {
    OptionType.BOOLEAN: traits.Bool,
    OptionType.INTEGER: traits.Int,
    OptionType.NUMBER: traits.Float,
    OptionType.NAMES: traits.Str,
    OptionType.FILE: partial(File, exists=True),
    OptionType.INDICES: partial(traits.Union, traits.List(traits.Int), File(exists=True)),
}
DENOISE_OPTIONS = (
    get_declared_options(Inputs)
    | get_declared_options(Settings, "timing", "motion_format", "cleaning")
    | get_declared_options(ExecutionOptions, "report", "discard_edits")
)


def build_trait(option: Option) -> Any:
    """Return the Nipype trait for `option`, which is a list trait if the option takes several values."""
    make_trait = partial(traits.Enum, *option.choices) if option.choices else TRAIT_FACTORIES[option.value_type]
    is_list = option.is_multiple or option.value_type is OptionType.NAMES
    return traits.List(make_trait(), desc=option.help) if is_list else make_trait(desc=option.help)


class DenoiseInputSpec(BaseInterfaceInputSpec):
    """The inputs of `Denoise`. A trait for each of `DENOISE_OPTIONS` is added after the class definition."""

    in_file = File(exists=True, mandatory=True, desc="a realigned, unsmoothed run")
    out_file = File(hash_files=False, desc="path of the denoised image; by default the input name with desc-tcca")
    num_threads = traits.Int(1, usedefault=True, nohash=True, desc="number of threads")

    def get_hashval(self, hash_method: str | None = None) -> tuple[Any, str]:
        """Return the hashed inputs and a digest that also covers the JSON sidecars of the run, echoes and recordings.

        The sidecars supply the timing of each, so a change to one must invalidate Nipype's cache.
        """
        hashed_inputs, input_digest = super().get_hashval(hash_method)
        input_values = self.get_traitsfree()
        image_paths = [input_values.get("in_file"), *input_values.get("echoes", []), *input_values.get("physio", [])]
        sidecar_paths = [get_sidecar_path(Path(image_path)) for image_path in image_paths if image_path]
        sidecar_bytes = b"".join(path.read_bytes() for path in sidecar_paths if path.exists())
        combined_hash = hashlib.md5(input_digest.encode() + sidecar_bytes, usedforsecurity=False)
        return hashed_inputs, combined_hash.hexdigest()


for name, option in DENOISE_OPTIONS.items():
    DenoiseInputSpec.add_class_trait(name, build_trait(option))


class DenoiseOutputSpec(TraitedSpec):
    """The output files of `Denoise`."""

    out_file = File(exists=True, desc="the denoised image")
    components = File(exists=True, desc="the spatial maps of the components")
    mixing = File(exists=True, desc="the time courses of the components")
    metrics = File(exists=True, desc="the labels, classification reasons and metrics of the components")
    mask = File(exists=True, desc="the mask of the fitted voxels")
    sidecar = File(exists=True, desc="the JSON sidecar")
    confounds = File(exists=True, desc="the confounds table of the denoised image")
    descriptions = File(exists=True, desc="the column descriptions of the confounds table")
    edits = File(exists=True, desc="the record of manual label edits")
    given = File(desc="the input confounds, before denoising")
    noise = File(desc="the thermal noise map")
    report = File(desc="the HTML report")
    parcels = File(desc="the atlas on the grid of the run, within the brain mask")
    timeseries = File(desc="the time series of the parcels")
    connectivity = File(desc="the correlations between the parcels")
    connectivity_se = File(desc="the standard error of Fisher's z")
    connectivity_before = File(desc="the correlations before denoising")
    coverage = File(desc="the coverage of each parcel")


class Denoise(SimpleInterface):
    """An interface that denoises one run. It writes to the node's working directory unless `out_file` is absolute."""

    input_spec = DenoiseInputSpec
    output_spec = DenoiseOutputSpec

    def _run_interface(self, runtime: Any) -> Any:
        """Call `fmri_tcca.denoise` with the input traits, and store the output paths."""
        arguments = self.inputs.get_traitsfree()
        image_path = Path(arguments.pop("in_file"))
        output_path = Path(runtime.cwd, arguments.pop("out_file", get_output_name(image_path)))
        thread_count = arguments.pop("num_threads")
        # Before a rerun, Nipype clears only the node's working directory, so outputs elsewhere must be overwritten.
        result = fmri_tcca.denoise(image_path, output_path, threads=thread_count, overwrite=True, **arguments)
        for file_key, path in result.files.items():
            trait_name = "out_file" if file_key == "cleaned" else file_key
            self._results[trait_name] = str(path)
        return runtime
