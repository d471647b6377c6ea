"""Prints the licence of every crate that is linked into the binary. The argument is the target's triple."""

import json
import re
import subprocess
import sys
from pathlib import Path

LICENCE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)
STATIC_LIBRARIES = """The binary also holds the Rust standard library (MIT OR Apache-2.0) and the GNU C Library
(LGPL-2.1-or-later, https://www.gnu.org/software/libc/). To link it with another version of either, build it from
source with deploy/release."""


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def main(target: str) -> None:
    tree = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none", "--target", target)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", target))["packages"]
    print(STATIC_LIBRARIES)
    printed_for: dict[str, str] = {}
    for package in packages:
        is_seawall = package["source"] is None
        if is_seawall or (package["name"], f"v{package['version']}") not in linked:
            continue
        print(f"\n{'=' * 80}\n{package['name']} {package['version']}: {package['license']}\n{package['repository'] or ''}")
        # Some crates bundle a C library, with its own licence in a subfolder.
        for file in sorted(Path(package["manifest_path"]).parent.rglob("*")):
            if not file.is_file() or not LICENCE_FILE.match(file.name) or file.suffix == ".rs":
                continue
            text = file.read_text(errors="replace").strip()
            if text in printed_for:
                print(f"\n{file.name}: the same text as {printed_for[text]}, above.")
            else:
                printed_for[text] = f"{package['name']}'s {file.name}"
                print(f"\n{text}")


if __name__ == "__main__":
    main(sys.argv[1])
