"""The tables of a connectome, and the sidecar's description of its parcels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from fmri_tcca.core.linalg import Array
from fmri_tcca.io.paths import convert_read_errors
from fmri_tcca.io.tables.delimited import format_cell, format_matrix, format_numbers, format_table
from fmri_tcca.method.diagnostics.connectivity import Connectome, Parcellation, Parcels

PARCEL_COLUMN = "parcel"
CENTRE_DECIMALS = 1


def format_connectome(connectome: Connectome) -> dict[str, str]:
    """Return the text of each table of `connectome`, by file type."""
    parcels = connectome.parcels
    names = [str(format_cell(name)) for name in parcels.names]
    coverage_rows = zip(parcels.names, parcels.labels, connectome.coverage.tolist())
    return {
        "timeseries": format_matrix(names, connectome.series),
        "connectivity": format_square_matrix(names, connectome.correlations),
        "connectivity_se": format_square_matrix(names, connectome.standard_errors),
        "connectivity_before": format_square_matrix(names, connectome.input_correlations),
        "coverage": format_table([PARCEL_COLUMN, "index", "coverage"], coverage_rows),
    }


def format_square_matrix(names: Sequence[str], matrix: Array) -> str:
    """Return `matrix` as tab-separated text, with `names` in the header and in the first column."""
    name_cells = (format_table([name], []).removesuffix("\n") for name in names)
    rows = format_numbers(matrix).splitlines(keepends=True)
    return format_table([PARCEL_COLUMN, *names], []) + "".join(f"{cell}\t{row}" for cell, row in zip(name_cells, rows))


def read_square_matrix(path: Path, parcel_count: int) -> Array:
    """Return the values that `format_square_matrix` wrote to `path`, with shape (parcel_count, parcel_count)."""
    with convert_read_errors(path, "a connectivity matrix"):
        table = pd.read_csv(path, sep="\t", index_col=0)
        return np.asarray(table, np.float32).reshape(parcel_count, parcel_count)


def describe_parcellation(parcellation: Parcellation, centres_mm: Array | None) -> dict[str, Any]:
    """Return the sidecar's `Parcels`. `centres_mm` has shape (parcel_count, 3), and is None for surface data."""
    parcels = parcellation.parcels
    return {
        "Atlas": parcels.atlas,
        "Labels": list(parcels.labels),
        "Names": list(parcels.names),
        "Sizes": list(parcels.sizes),
        "Coverage": parcellation.coverage.tolist(),
        "Centres": None if centres_mm is None else centres_mm.round(CENTRE_DECIMALS).tolist(),
    }


def parse_parcels(content: Mapping[str, Any]) -> Parcels:
    """Return the parcels in `content`, which is the result of `describe_parcellation`."""
    return Parcels(content["Atlas"], content["Labels"], content["Names"], content["Sizes"])
