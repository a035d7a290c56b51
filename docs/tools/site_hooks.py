"""MkDocs hooks that let the same Markdown work on GitHub and in the built manual.

A page may link to any file of the repository. Those outside docs/ become pages under
repository/. Equations become MathML, so that the site needs no script or font from elsewhere.
"""

import html
import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
OUTSIDE = "repository"

_LOCAL_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
_MATH_BLOCK = re.compile(r"^```math\n(.*?)\n```$", re.DOTALL | re.MULTILINE)
_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_FROM_ELSEWHERE = re.compile(r'<(?:script|link|img)\b[^>]*="(?:https?:)?//[^"]*"')


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file outside docs/ that a page links to."""
    unread = [DOCS / file.src_uri for file in files.documentation_pages()]
    while unread:
        source = unread.pop()
        for link in _LOCAL_LINK.findall(source.read_text(encoding="utf-8")):
            target = (source.parent / link).resolve()
            if target.is_relative_to(DOCS) or not target.is_file():
                continue
            uri = _uri_of(target)
            if files.get_file_from_path(uri):
                continue
            files.append(File.generated(config, uri, content=_as_markdown(target)))
            if target.suffix == ".md":
                unread.append(target)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link at its place in the site, and mark the `math` blocks as equations."""
    uri = Path(page.file.src_uri)
    source = ROOT / uri.relative_to(OUTSIDE) if uri.is_relative_to(OUTSIDE) else DOCS / uri
    if not source.exists():  # the page only quotes a file of code
        return markdown

    def relink(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(_uri_of(target), uri.parent)

    markdown = _LOCAL_LINK.sub(relink, markdown)
    return _MATH_BLOCK.sub(r"$$\n\1\n$$", markdown)


def on_page_content(content: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Replace each equation by MathML, which browsers draw by themselves."""

    def to_mathml(equation: re.Match[str]) -> str:
        display = "block" if equation[1] == "div" else "inline"
        mathml = convert(html.unescape(equation[2]), display=display)
        # TeX leaves a thin space between a function and its argument, and the converter does not.
        return re.sub(r"<mi>(log|exp)</mi>", r'\g<0><mspace width="0.17em"></mspace>', mathml)

    return _EQUATION.sub(to_mathml, content)


def on_post_page(output: str, page: Page, config: MkDocsConfig) -> None:
    """Fail the build if a page would load anything from another host."""
    found = _FROM_ELSEWHERE.search(output)
    if found:
        raise PluginError(f"{page.file.src_uri} loads from another host: {found[0]}")


def _uri_of(file: Path) -> str:
    """Return the path by which MkDocs knows a file of the repository."""
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    uri = f"{OUTSIDE}/{file.relative_to(ROOT).as_posix()}"
    return uri if file.suffix == ".md" else f"{uri}.md"


def _as_markdown(file: Path) -> str:
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".md":
        return text
    language = file.suffix.removeprefix(".")
    return f"# `{file.relative_to(ROOT)}`\n\n````{language}\n{text}````\n"
