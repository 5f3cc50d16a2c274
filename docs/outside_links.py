"""A MkDocs hook that makes links out of docs/ work in the built site, as they do on GitHub.

Each file or folder of the repository that a page links to becomes a page under repository/. A link
to something that doesn't exist is left as it is, so that the strict build reports it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=[)#])")
LANGUAGES = {".py": "python", ".yaml": "yaml"}


def uri_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def markdown_of(path: Path) -> str:
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.glob("[!._]*"))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"{title}````{LANGUAGES.get(path.suffix, 'text')}\n{text}\n````\n"


def targets_of(markdown: str, page: Path) -> dict[str, Path]:
    """The links of a page that lead to something in the repository."""
    paths = {link: (page.parent / link).resolve() for link in LINK.findall(markdown)}
    return {link: at for link, at in paths.items() if at.exists() and ROOT in at.parents}


def relinked(markdown: str, page: Path) -> str:
    folder = posixpath.dirname(uri_of(page)) or "."
    targets = targets_of(markdown, page)
    links = {link: posixpath.relpath(uri_of(at), folder) for link, at in targets.items()}
    return LINK.sub(lambda link: links.get(link[0], link[0]), markdown)


def on_files(files, config):
    unread = [DOCS / page.src_uri for page in files.documentation_pages()]
    while unread:
        page = unread.pop()
        for target in targets_of(markdown_of(page), page).values():
            uri = uri_of(target)
            if not target.is_relative_to(DOCS) and not files.get_file_from_path(uri):
                content = relinked(markdown_of(target), target)
                hidden = InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, uri, content=content, inclusion=hidden))
                unread.append(target)
    return files


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else relinked(markdown, DOCS / page.file.src_uri)
