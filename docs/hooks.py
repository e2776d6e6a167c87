"""MkDocs hooks that add the pages which lie outside `docs/`, such as the README and the notebooks.

Links are written as they work in the repository, and rewritten here for the site. Notebooks become
Markdown from their stored outputs, so they need no kernel, and the strict build checks their links.
"""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
_RELATIVE_LINK = re.compile(r"(?<!!)\[([^\[\]]+)\]\((?!\w+:)([^)#\s]+)(#[^)\s]*)?\)")


def _notebooks() -> dict[str, str]:
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    return {f"notebooks/{path.name}": f"notebooks/{path.stem}.md" for path in paths}


def _added() -> dict[str, str]:
    """Each page's path in the repository, and on the site."""
    pages = {
        "README.md": "index.md",
        "CHANGELOG.md": "changelog.md",
        "CONTRIBUTING.md": "contributing.md",
        "LICENSE": "license.md",
    }
    return pages | _notebooks()


def _fenced(text: str, language: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def _output(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        image = "".join("".join(data["image/png"]).split())
        return f'<p><img alt="The plot of the code above" src="data:image/png;base64,{image}"></p>'
    if "text/markdown" in data:
        return "".join(data["text/markdown"])
    return _fenced("".join(output.get("text") or data.get("text/plain", "")), "{.text .output}")


def _markdown(path: Path) -> str:
    text = path.read_text("utf-8")
    if path.suffix != ".ipynb":
        return text if path.suffix == ".md" else _fenced(text, "text")
    parts = []
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        parts.append(_fenced(source, "python") if cell["cell_type"] == "code" else source)
        parts.extend(map(_output, cell.get("outputs", ())))
    return "\n\n".join(parts)


def on_config(config: MkDocsConfig) -> None:
    (section,) = (entry for entry in config.nav or () if "Notebooks" in entry)
    section["Notebooks"] = list(_notebooks().values())


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, page in _added().items():
        files.append(File.generated(config, page, content=_markdown(ROOT / source)))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    added, here = _added(), page.file.src_uri
    source = next((x for x in added if added[x] == here), f"docs/{here}")
    folders = {"notebooks": min(_notebooks().values()), "docs/reference": "reference/logits.md"}

    def for_the_site(link: re.Match[str]) -> str:
        text, target, anchor = link.groups("")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source), target))
        path = (added | folders).get(path, path.removeprefix("docs/"))
        return f"[{text}]({posixpath.relpath(path, posixpath.dirname(here) or '.')}{anchor})"

    return _RELATIVE_LINK.sub(for_the_site, markdown)
