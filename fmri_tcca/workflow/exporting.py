"""The command `regressors`: export a cleaned run's confounds as the text files that AFNI, SPM and FEAT read."""

from collections.abc import Sequence
from pathlib import Path

from fmri_tcca.errors import OutputError
from fmri_tcca.io.results import ownership
from fmri_tcca.io.results.atomic_write import write_atomically
from fmri_tcca.io.tables import confounds_table
from fmri_tcca.io.tables.delimited import format_numbers, read_table


def write_regressors(
    table_path: Path, out: Path, censor_file: Path | None, columns: Sequence[str], overwrite: bool
) -> tuple[int, int]:
    """Write the GLM regressors from the confounds table at `table_path`, including its `columns`, to `out`.

    Censored volumes are marked with 0 in `censor_file`, or get spike regressors if that is None.
    Return the number of regressors and the number of censored volumes.
    """
    if censor_file and ownership.is_same_file(out, censor_file):
        raise OutputError(f"`censor_file` must differ from the output; both are {out}.")
    table = read_table(table_path)
    regressors, is_kept = confounds_table.select_glm_regressors(table, columns, with_spikes=censor_file is None)
    contents = {out: format_numbers(regressors)}
    if censor_file:
        contents[censor_file] = format_numbers(is_kept[:, None])
    output_paths = list(contents)
    ownership.require_writable(output_paths, [table_path], output_paths, overwrite)
    with write_atomically(output_paths) as writer:
        for path, content in contents.items():
            writer.write_content(path, content)
    return regressors.shape[1], int((~is_kept).sum())
