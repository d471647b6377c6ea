"""Checks the rules of docs/architecture.md: imports point down the layers, and no files import each other in a circle."""

import graphlib
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
# From the top down. The folders of one line may use each other.
LAYERS = """
cli app admin
proxy
observe
gate auth locks admission
fleet database
cache
routes
server upstream
config net
patterns
message json
base
"""
DEPTH = {folder: depth for depth, line in enumerate(LAYERS.split("\n")) for folder in line.split()}

Module = tuple[str, ...]


def module_of(file: Path) -> Module:
    parts = file.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] == "mod" else parts


def paths_in(module: Module, text: str) -> set[Module]:
    """Every path that starts with crate, super or self, made absolute."""
    found = set()
    code = re.sub(r"//.*|pub\(in [\w:]+\)", "", text.split("#[cfg(test)]\nmod tests {")[0])
    for path, group in re.findall(r"\b((?:crate|super|self)(?:::\w+)*)::(\{[^;]*\}|\w+|\*)", code):
        for name in group.strip("{}").split(","):
            base = list(module)
            for step in path.split("::") + name.split(" as ")[0].strip().split("::"):
                if step == "crate":
                    base = []
                elif step == "super":
                    base.pop()
                elif step not in ("self", ""):
                    base.append(step)
            found.add(tuple(base))
    return found


def main() -> int:
    files = [file for file in SOURCE.rglob("*.rs") if not file.stem.endswith("tests") and file.stem not in ("lib", "main")]
    texts = {module_of(file): file.read_text() for file in files}
    imports: dict[str, set[str]] = {}
    faults = []
    for module, text in texts.items():
        for path in paths_in(module, text):
            target = next((path[:end] for end in range(len(path), 0, -1) if path[:end] in texts), module)
            if DEPTH[target[0]] < DEPTH[module[0]]:
                faults.append(f"{'/'.join(module)} imports {'/'.join(target)}, which is above it")
            elif target != module:
                imports.setdefault("/".join(module), set()).add("/".join(target))
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            break
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            faults.append("a circle of imports: " + " -> ".join(circle))
            imports[circle[0]].discard(circle[1])
    for fault in sorted(set(faults)):
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
