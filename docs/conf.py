"""The Sphinx configuration. `sphinx-build docs build/docs` builds the site, and runs the gallery's examples."""

import re

from fmri_tcca import __version__

project = "fmri-tcca"
copyright = "The fmri-tcca developers"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_click",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["examples"]
html_theme = "furo"
default_role = "code"
smartquotes = False  # They would convert the two hyphens of a flag to a dash.
myst_heading_anchors = 3
autodoc_typehints = "none"  # The docstrings give the types.
napoleon_use_ivar = True
napoleon_use_rtype = False
sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "write_computation_times": False,
}

# In reStructuredText, "*.par" would start an emphasis, and "trans_?" would be a link.
WILDCARD_PATTERN = re.compile(r"(?<=\s)\*(?=[._]\w)|_(?=\?)")


def escape_wildcards(*arguments):
    """Escape the glob patterns in the lines of a help text or docstring, which are the last argument."""
    lines = arguments[-1]
    lines[:] = [WILDCARD_PATTERN.sub(r"\\\g<0>", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", escape_wildcards)
    app.connect("sphinx-click-process-options", escape_wildcards)
