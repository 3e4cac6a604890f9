"""Lets a process parse a program's first header once, which saves about a second a compile.

The product does not: NVRTC keeps 130 MB of temporary files for each architecture, and would miss
an edit to that header.
"""

from torch_vidrial.jit import nvrtc


def keep_headers_in(folder):
    plain = nvrtc.compile_source

    def compile_source(name, source, options):
        more = ["--pch", f"--pch-dir={folder}", "--pch-messages=false"]
        marked = source.replace("\n", "\n#pragma nv_hdrstop\n", 1)
        return plain(name, marked, [*options, *more])

    nvrtc.compile_source = compile_source
