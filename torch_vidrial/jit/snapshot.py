"""A source with our headers and the user's, read once. The cache key and NVRTC both get this copy.

NVRTC is left to find only the toolchain's headers on disk. So neither the working directory nor an
edit during a compile can put another file's code under a key.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_vidrial.jit import headers, toolchain

# NVRTC looks for a quoted name beside the including file, and nothing can lie in this folder.
NOWHERE = b"/dev/null"
# Every mention counts, whatever #if surrounds it. A macro may hold the name for a later #include.
_HEADER_NAME = re.compile(
    rb"(?:#[ \t]*include|__has_include[ \t]*\("
    rb'|#[ \t]*define[ \t]+\w+(?=[ \t]+[<"][^>"\n]+\.(?:h|hpp|cuh|inc|inl)[>"]))'
    rb'[ \t]*([<"][^>"\n]+[>"])'
)
# In Shift JIS, GBK and Big5 a character may end in a backslash's byte, which would join two lines.
_FALSE_CONTINUATION = re.compile(rb"(//.*[\x81-\xfe])\\$", re.MULTILINE)


def _text_of(path: bytes) -> bytes:
    """NVRTC accepts any bytes in a comment, but no byte-order mark, and stops at a NUL."""
    content = Path(os.fsdecode(path)).read_bytes()
    if b"\0" in content:
        return b"#error this file is UTF-16 or is not text: save it as UTF-8\n"
    text = b"\n".join(content.removeprefix(codecs.BOM_UTF8).splitlines()) + b"\n"
    return text if text.isascii() else _FALSE_CONTINUATION.sub(rb"\1", text)


@dataclass(frozen=True)
class Snapshot:
    texts: tuple[bytes, ...]  # the source first; each names the others by their positions here
    paths: tuple[bytes, ...]
    toolchain_names: frozenset[bytes]

    def digest(self) -> str:
        """Changes with the content of any file, and not with their location."""
        others = headers.toolchain_digest(self.toolchain_names, toolchain.current().include_dir)
        return hashlib.sha256(b"\0".join((*self.texts, others.encode()))).hexdigest()

    def files(self) -> dict[bytes, bytes]:
        """By name, the source first. Messages and line info show the real paths."""
        return {
            _name_of(position): b'#line 1 "%s"\n%s' % (re.sub(rb'["\\]', rb"\\\g<0>", path), text)
            for position, (path, text) in enumerate(zip(self.paths, self.texts, strict=True))
        }


def _name_of(position: int) -> bytes:
    return b"%s/%d.cu" % (NOWHERE, position)


def take(name: str, source: str, folders: Sequence[Path]) -> Snapshot:
    """A quoted name is first sought beside its includer. The source lies in the last folder."""
    roots = [os.fsencode(folder) for folder in folders]
    paths, toolchain_names = [f"{name}.cu".encode()], set()

    def linked(text: bytes, beside: bytes) -> bytes:
        def link(mention: re.Match[bytes]) -> bytes:
            quoted, header = mention[1].startswith(b'"'), mention[1][1:-1]
            places = (os.path.join(root, header) for root in [beside] * quoted + roots)
            found = next(filter(os.path.isfile, places), None)
            if found is None:
                toolchain_names.add(header)
                return mention[0]
            path = os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found))
            if path not in paths:
                paths.append(path)
            return b'%s"%s"' % (mention[0].removesuffix(mention[1]), _name_of(paths.index(path)))

        return _HEADER_NAME.sub(link, text)

    texts = [linked(source.encode(), roots[-1])]
    while len(texts) < len(paths):
        path = paths[len(texts)]
        texts.append(linked(_text_of(path), os.path.dirname(path)))
    return Snapshot(tuple(texts), tuple(paths), frozenset(toolchain_names))
