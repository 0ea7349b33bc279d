"""Puts the examples in the manual's site, so that the links to them work there too."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def on_files(files: Files, config: Any) -> Files:
    for path in filter(Path.is_file, _EXAMPLES.iterdir()):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../examples/", "](examples/")
