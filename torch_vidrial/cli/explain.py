"""Show what a config derives, compare two configs, or draw a layout. Needs no GPU."""

import argparse
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from torch_vidrial import jit
from torch_vidrial.cli import drawing, naming, signature
from torch_vidrial.tuning import selection, space

Tree = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    changes: dict[str, Any] = {"nargs": "+", "metavar": "field=value"}
    parser.add_argument("--config", default=[], help="changes to the call's config", **changes)
    views = parser.add_mutually_exclusive_group()
    views.add_argument("--brief", action="store_true", help="only the config and its resources")
    views.add_argument("--versus", help="show only what these further changes alter", **changes)
    views.add_argument("--draw", metavar="NAME", help="draw this fragment or shared tile")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="with --draw: also as a picture")
    parser.add_argument("--arch", help="default: this machine's GPU, or sm_90")


def _layouts(binary: jit.Binary) -> dict[str, Tree]:
    return {name: it for name, it in binary.facts["derived"].items() if isinstance(it, dict)}


def _describe(layout: Tree) -> Tree:
    elements, item_bytes = layout["rows"] * layout["cols"], getattr(torch, layout["dtype"]).itemsize
    shape = {"tile": f"{layout['rows']} x {layout['cols']} {layout['dtype']}"}
    if layout["kind"] == "shared":
        return shape | {
            "bytes": elements * item_bytes,
            "offsets": str(drawing.cute_layout(layout["offsets"])),
            "swizzle bytes": layout["swizzle_bytes"],
        }
    threads, values = (drawing.cute_layout(layout[mode]) for mode in ("threads", "values"))
    return shape | {
        "registers a thread": -(-values.size() * item_bytes // 4),
        "threads": str(threads),
        "values": str(values),
    }


def _tree(spec: Any, tuning: Any, binary: jit.Binary) -> Tree:
    facts, layouts = binary.facts, _layouts(binary)

    def of_kind(kind: str) -> Tree:
        return {name: _describe(it) for name, it in layouts.items() if it["kind"] == kind}

    return {
        "Spec": space.fields_of(spec),
        "Tuning": space.fields_of(tuning),
        "block": {
            "threads": facts["threads"],
            "slowdowns": "; ".join(binary.slowdowns) or "none",
            **{name: it for name, it in facts["derived"].items() if name not in layouts},
        },
        "shared memory": {"total bytes": facts["shared_bytes"], **of_kind("shared")},
        "registers": {"a thread at launch": binary.registers, **of_kind("fragment")},
    }


def _print_tree(tree: Tree, indent: str = "") -> None:
    for position, (name, value) in enumerate(tree.items(), 1):
        branch, trunk = ("`- ", "   ") if position == len(tree) else ("|- ", "|  ")
        if isinstance(value, dict):
            print(f"{indent}{branch}{name}")
            _print_tree(value, indent + trunk)
        else:
            print(f"{indent}{branch}{name}: {value}")


def _leaves(tree: Tree, path: str = "") -> Tree:
    leaves: Tree = {}
    for name, value in tree.items():
        nested = isinstance(value, dict)
        leaves |= _leaves(value, f"{path}{name} / ") if nested else {path + name: str(value)}
    return leaves


def _print_differences(first: Tree, second: Tree) -> None:
    a, b = _leaves(first), _leaves(second)
    rows = [(key, a.get(key, "-"), b.get(key, "-")) for key in a | b if a.get(key) != b.get(key)]
    print(tabulate(rows, ["", "config", "versus"]) if rows else "the two configs are the same")


def run(options: argparse.Namespace) -> int:
    if options.plot and not options.draw:
        raise naming.UsageError("--plot needs --draw NAME")
    kernel = naming.load_kernel(options.kernel)
    gpu = naming.named_target(kernel, options.arch)
    case, *more = naming.parse_cases(options.case)
    if more:
        raise naming.UsageError("explain takes one value for each name")
    call = naming.planned_call(kernel, case)
    choice = selection.choose(kernel, call, gpu)
    tuning = naming.changed_tuning(choice.tuning, options.config)
    binary = jit.build(kernel.template.program(gpu, call.spec, tuning))
    signature.check_arguments(kernel.name, binary, call.arguments)

    if options.draw:
        layouts = _layouts(binary)
        if options.draw not in layouts:
            known = ", ".join(layouts) or "none, for it has no describe()"
            raise naming.UsageError(f"{kernel.name} has no {options.draw!r}: it has {known}")
        picture = drawing.draw(layouts[options.draw])
        print(drawing.as_text(picture))
        if options.plot:
            drawing.save(picture, options.plot)
    elif options.versus:
        other = naming.changed_tuning(tuning, options.versus)
        other_binary = jit.build(kernel.template.program(gpu, call.spec, other))
        signature.check_arguments(kernel.name, other_binary, call.arguments)
        _print_differences(_tree(call.spec, tuning, binary), _tree(call.spec, other, other_binary))
    else:
        origin = choice.origin + (", with your changes" if options.config else "")
        print(f"{kernel.name} on {gpu.arch}, config from {origin}")
        if options.brief:
            print(f"{space.label(tuning)}\n{binary.resources()}")
        else:
            _print_tree(_tree(call.spec, tuning, binary))
    return 0
