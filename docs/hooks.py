"""What MkDocs needs to build the site from files that also read well in the repository."""

import posixpath
import re
import shutil
from pathlib import Path

import griffe
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"\]\((?!\w+:|#)([^)#\s]+)")


@event_priority(100)  # before mkdocstrings looks for its paths
def on_config(config):
    """Lay the four folders out as setup.py installs them. mkdocstrings reads them there, and imports nothing."""
    package = ROOT / "build/docs-source/restrike"
    shutil.rmtree(package, ignore_errors=True)
    for folder in ("trainer", "plugins", "accelerators", "data"):
        target = package if folder == "trainer" else package / folder
        shutil.copytree(ROOT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))


def on_files(files, config):
    """Give a page to each file outside docs/ that the manual links to."""
    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    for path in sorted((ROOT / "examples").glob("*.*")):
        name = f"examples/{path.name}"
        text = f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}````\n"
        files.append(File.generated(config, f"{name}.md", content=text))


def on_page_markdown(markdown, page, config, files):
    """Point the links that leave docs/ at those pages."""
    folder = posixpath.dirname(page.file.src_uri) or "."

    def moved(link):
        target = posixpath.normpath(posixpath.join(folder, link[1]))
        if not target.startswith("../"):
            return link[0]
        return "](" + posixpath.relpath(target.removeprefix("../").removesuffix(".md") + ".md", folder)

    return LINK.sub(moved, markdown)


class FenceDoctests(griffe.Extension):
    """Markdown would take a docstring's `>>>` lines for a quotation."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
