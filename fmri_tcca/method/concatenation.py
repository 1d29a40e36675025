"""Support for concatenated runs, which are denoised separately: split their components and merge their results."""

from collections.abc import Callable, Sequence
from copy import replace

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method.components import Components
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.removal.model import Removal, equalise_run_means
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings


def find_run_components(components: Components, run_slice: slice) -> Array:
    """Return the indices of the components that belong to the run with the volumes `run_slice`.

    A component's time course is zero outside its run.
    """
    return np.flatnonzero(components.time_courses[run_slice].any(0))


def extract_run_components(components: Components, run_slice: slice) -> Components:
    """Return the components of the run with the volumes `run_slice`, with time courses cropped to those volumes."""
    run_components = components.select_components(find_run_components(components, run_slice))
    return replace(run_components, time_courses=run_components.time_courses[run_slice])


def build_block_diagonal(blocks: Sequence[Array]) -> Array:
    """Return the matrix that has the matrices `blocks` on its diagonal and zeros elsewhere."""
    row_count = sum(len(block) for block in blocks)
    row_offsets = np.cumsum([0, *map(len, blocks)])
    padded_blocks = [
        np.pad(block, ((row_offset, row_count - row_offset - len(block)), (0, 0)))
        for row_offset, block in zip(row_offsets, blocks)
    ]
    return np.hstack(padded_blocks)


def concatenate_components(components_by_run: Sequence[Components]) -> Components:
    """Return the components of consecutive runs, with each time course padded with zeros outside its run."""
    metrics = {
        name: np.concatenate([components.metrics[name] for components in components_by_run])
        for name in components_by_run[0].metrics
    }
    return Components(
        build_block_diagonal([components.time_courses for components in components_by_run]),
        np.concatenate([components.weights for components in components_by_run]),
        [reason for components in components_by_run for reason in components.reasons],
        metrics,
    )


def concatenate_results(
    run_results: Sequence[DenoiseResult],
    context: RunContext,
    settings: Settings,
    order_components: Callable[[Components], Array],
) -> DenoiseResult:
    """Merge the results of consecutive runs into one, or return a single result unchanged.

    `order_components` receives the concatenated components, and returns their indices in output order.
    """
    if len(run_results) == 1:
        return run_results[0]
    components = concatenate_components([result.components for result in run_results])
    order = order_components(components)
    maps = [component_map for result in run_results for component_map in result.maps]
    preprocessed_runs = [preprocessed for result in run_results for preprocessed in result.runs]
    run_removals = [
        run_removal for result in run_results if result.removal is not None for run_removal in result.removal.runs
    ]
    removal = None
    if run_removals:
        removal = Removal(equalise_run_means(run_removals, preprocessed_runs, context, bool(settings.keep_trend)))
    noise_maps = [result.noise_map for result in run_results if result.noise_map is not None]
    return DenoiseResult(
        preprocessed_runs,
        components.select_components(order),
        [maps[index] for index in order],
        removal,
        np.mean(noise_maps, axis=0) if noise_maps else None,
    )
