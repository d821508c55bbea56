"""The Sphinx configuration of the manual.

The pages are plain Markdown, so that a Git host renders them too. For the site, `prepare_page`
replaces each block between `<!-- site: NAME -->` and `<!-- /site -->` with generated text, and
each link to `bibliography.md#KEY` with a citation of that entry of `references.bib`.
"""

import importlib.metadata
import re
import sys
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

DOCS_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(DOCS_DIRECTORY))

import reference  # noqa: E402

project = "v2xlab"
author = "The v2xlab contributors"
project_copyright = author
release = importlib.metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.bibtex"]
default_role = "literal"
highlight_language = "text"
myst_heading_anchors = 3
bibtex_bibfiles = ["references.bib"]
bibtex_default_style = "plain"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_title = "v2xlab manual"
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]

ROOT_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changes.md",
    "CONTRIBUTING.md": "developing.md",
}


def include_root_page(name: str) -> str:
    """Return a page of the repository's root, with its links made relative to `docs/`."""
    text = (DOCS_DIRECTORY.parent / name).read_text(encoding="utf-8")
    return re.sub(r"\]\((?!https?:|#)", "](../", text).replace("](../docs/", "](")


def redirect_root_links(text: str) -> str:
    """Point the links to pages of the repository's root at their copies in the site."""
    for root_page, site_page in ROOT_PAGES.items():
        text = text.replace(f"](../{root_page}", f"]({site_page}")
    return text


def render_navigation() -> str:
    """Return the sidebar, which follows the README's table of pages."""
    table = redirect_root_links(include_root_page("README.md"))
    groups = re.findall(r"^\| \*\*(.+?)\*\* \|.*\n((?:\| \[.*\n)+)", table, re.MULTILINE)
    return "".join(
        f"```{{toctree}}\n:hidden:\n:caption: {caption}\n\n"
        + "".join(
            f"{title} <{page}>\n" for title, page in re.findall(r"\| \[(.+?)\]\((.+?)\.md\)", rows)
        )
        + "```\n\n"
        for caption, rows in groups
    )


def render_block(name: str) -> str:
    if name in ROOT_PAGES:
        return include_root_page(name)
    if name.endswith(".py"):
        return f"```{{literalinclude}} ../{name}\n:language: python\n```\n"
    renderers = reference.TABLE_RENDERERS | {
        "api": reference.render_api,
        "navigation": render_navigation,
        "bibliography": lambda: "```{bibliography}\n:all:\n```\n",
    }
    return renderers[name]()


def prepare_page(app: Sphinx, page: str, source: list[str]) -> None:
    text = re.sub(
        r"<!-- site: (\S+) -->.*?<!-- /site -->",
        lambda match: render_block(match[1]),
        source[0],
        flags=re.DOTALL,
    )
    text = redirect_root_links(text)
    source[0] = re.sub(r"\[([^]]+)\]\(bibliography\.md#(\w+)\)", r"\1 {cite:p}`\2`", text)


def prepare_docstring(
    app: Sphinx, kind: str, name: str, item: Any, options: Any, lines: list[str]
) -> None:
    lines[:] = reference.escape_code_suffixes("\n".join(lines)).split("\n")


def setup(app: Sphinx) -> None:
    app.connect("source-read", prepare_page)
    app.connect("autodoc-process-docstring", prepare_docstring)
