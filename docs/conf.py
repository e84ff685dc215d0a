"""Sphinx settings for the manual. Build it with `nox -s docs`."""

project = "monarch-mesh"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
exclude_patterns = ["_build", "examples/**/*.md"]
myst_heading_anchors = 3
default_role = "code"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # torch's docstrings link to its own manual.
