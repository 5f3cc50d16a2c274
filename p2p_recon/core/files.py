"""Reading users' text, writing whole files, and finding the files that ship with the package."""

import codecs
import errno
import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import webencodings

from p2p_recon.core.errors import InputError, suggest

_SCRATCH_BYTES = 4


def read_bytes(path: Path, *, max_bytes: int, key: str | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}", key=key) from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes:,} bytes", key=key)
    return raw


def decode_text(raw: bytes, encoding: str = "utf-8", errors: str = "strict") -> str:
    """Decode text, making every line end a newline. A byte-order mark overrules the encoding."""
    known = webencodings.Encoding(encoding, codecs.lookup(encoding))
    text: str = webencodings.decode(raw, known, errors)[0]
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_of(
    raw: bytes,
    path: Path,
    *,
    key: str | None = None,
    encoding: str = "UTF-8",
    encoding_key: str | None = None,
) -> str:
    """Decode a user's file, or say how to mend it. `encoding_key` could name another encoding."""
    try:
        return decode_text(raw, encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"{path}, line {line}: not {encoding}; save it as UTF-8"
        if encoding_key:
            cause += f", or name its encoding in `{encoding_key}`, such as windows-1252"
        raise InputError(cause, key=key) from None


def read_text(path: Path, *, max_bytes: int, key: str | None = None) -> str:
    return text_of(read_bytes(path, max_bytes=max_bytes, key=key), path, key=key)


class WriteError(OSError):
    def __str__(self) -> str:
        causes = {errno.ENOSPC: "the disk is full", errno.EDQUOT: "the disk quota is used up"}
        return f"{self.filename} can't be written: {causes.get(self.errno or 0, self.strerror)}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step, so that no reader sees half a file.

    Its bytes reach the disk first, so that not even a power cut leaves an empty one.
    """
    scratch = path.with_name(f".{secrets.token_hex(_SCRATCH_BYTES)}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file)
        scratch.replace(path)
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def remove_scratch_files(folder: Path, names: Collection[str]) -> None:
    """Remove the scratch copies of these files that a killed writer left behind."""
    for path in folder.glob(f".{'[0-9a-f]' * 2 * _SCRATCH_BYTES}-*"):
        if path.name.partition("-")[2] in names:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def bundled_folder(name: str) -> Path:
    """Find a folder such as `scenarios`, in the installed package or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parent / name


def bundled_files(folder: str) -> dict[str, Path]:
    """Return the data files of a bundled folder by name, without its scripts and its README."""
    paths = sorted(bundled_folder(folder).glob("*.*"))
    return {path.stem: path for path in paths if path.suffix not in (".py", ".md")}


def find_bundled(folder: str, given: Path) -> Path | None:
    """Find the bundled file that `NAME`, `NAME.suffix` or `folder/NAME.suffix` stands for."""
    path = bundled_files(folder).get(given.stem)
    if path and given.parent in (Path(), Path(folder)) and given.suffix in ("", path.suffix):
        return path
    return None


def find_file(kind: str, given: str, folder: Path = Path()) -> Path:
    """Find a file relative to `folder`, or else the bundled scenario or sweep of that name."""
    path = folder / given
    if path.exists() and not path.is_dir():
        return path
    if bundled := find_bundled(f"{kind}s", Path(given)):
        return bundled
    cause = f"a folder, not a {kind} file" if path.is_dir() else "no such file"
    hint = suggest(path.stem, bundled_files(f"{kind}s"))
    raise InputError(f"{given}: {cause}. For a bundled {kind}, {hint}")
