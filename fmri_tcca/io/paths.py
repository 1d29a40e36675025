"""Path utilities: stems, sidecar paths, and the conversion of read errors to InputError."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fmri_tcca.errors import InputError, TccaError

EXTENSION_PATTERN = re.compile(
    r"(\.(dtseries|ptseries|dscalar|pscalar)\.nii|(\.func|\.shape)?\.gii|\.(nii|hdr|img|head|brik|mgz|mgh|mnc|par|rec|tsv))"
    r"(\.(gz|bz2|zst))?$",
    re.IGNORECASE,
)
MAX_CAUSE_LENGTH = 160  # characters of a parser's error message that are quoted


def get_stem(path: Path) -> Path:
    """Return `path` without its image or table extension.

    Symbolic links are not followed, because git-annex names their targets by hash.
    """
    return path.parent / EXTENSION_PATTERN.sub("", path.name)


def append_to_stem(stem: Path, suffix: str) -> Path:
    """Return `stem` with `suffix` appended to its file name."""
    return stem.parent / (stem.name + suffix)


def get_sidecar_path(path: Path) -> Path:
    """Return the path of the JSON sidecar of the image or table at `path`."""
    return append_to_stem(get_stem(path), ".json")


def resolve_parent(path: Path) -> Path:
    """Return `path` with its parent directory resolved.

    The file itself may be a symbolic link, as in git-annex, and keeps its name.
    """
    return path.parent.resolve() / path.name


def make_relative_path(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, with forward slashes."""
    return Path(os.path.relpath(resolve_parent(path), directory.resolve())).as_posix()


def find_result_directory(report_path: Path, stem: Path) -> Path:
    """Return the resolved directory that contains the report at `report_path` and the result `stem`.

    `report_path` comes from a URL, so it may be a symbolic link, or relative to the root of a web server. Its leading
    directories are therefore dropped until it exists in the working directory.
    """
    for start in range(len(report_path.parts)):
        candidate = Path(*report_path.parts[start:])
        for path in (candidate, candidate.resolve()):
            if path.exists() and append_to_stem(path.parent / stem, ".json").exists():
                return path.parent.resolve()
    raise InputError(
        f"{report_path} was not found with its result from the working directory {Path.cwd()}. "
        "Run the command in the directory that contains the report."
    )


def filter_paths(*values: object) -> list[Path]:
    """Return the `values` that are paths, omitting in-memory objects and None."""
    return [Path(value) for value in values if isinstance(value, str | os.PathLike)]


@contextmanager
def convert_read_errors(path: Path, expected_content: str) -> Iterator[None]:
    """Convert any failure to read `path` to an InputError.

    `expected_content` is a noun phrase for the message, such as "an image". Exceptions of every type are converted,
    because parsers raise arbitrary ones on corrupt files.
    """
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if os.path.islink(path):  # noqa: PTH114
            raise InputError(f"{path} is a broken symbolic link. In a DataLad dataset, fetch it with `datalad get`.")
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        yield
    except TccaError, MemoryError:
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: permission denied. Check its permissions.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a directory; expected {expected_content}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except Exception as error:
        one_line_message = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
        cause = getattr(error, "strerror", None) or one_line_message or type(error).__name__
        raise InputError(
            f"{path} cannot be read as {expected_content}: {cause}. If it is corrupt, copy it again."
        ) from error
