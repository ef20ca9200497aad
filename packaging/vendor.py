"""Makes manylinux wheels of plain ones: vendor.py TOOLCHAIN OUT_DIR WHEEL...

auditwheel copies libraries into a wheel under file names of their own, but it leaves libstdc++ to
the host, and conda-forge's libraries need a newer one than manylinux_2_28 has. A second libstdc++
is not safe under a new file name alone: the loader binds by symbol, to the copy that torch has made
global, and merges "unique" symbols across the whole process. So everything that the wheel carries
first gets symbol names of its own.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PLATFORM = f"manylinux_2_28_{platform.machine()}"
PREFIX = "tensorferry_"
# manylinux promises these. Exceptions need the process to have one unwinder, which is libgcc_s.
FROM_THE_HOST = {"libgcc_s.so.1", "libz.so.1"}
RUNTIME, OUR_RUNTIME = "libstdc++.so.6", "libstdc++-tensorferry.so.6"
HEADER_ONLY = {"cli11", "cppzmq", "libfabric", "nlohmann_json"}


def run(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def defined_symbols(binary: Path) -> set[str]:
    lines = run("nm", "--dynamic", "--defined-only", binary).splitlines()
    names = {name.partition("@")[0] for _, kind, name in map(str.split, lines) if kind != "A"}
    return names - {"_init", "_fini", "_end", "_edata", "__bss_start"}


def loaded_by(binaries: list[Path], toolchain: Path) -> set[Path]:
    listing = run("ldd", *binaries, LD_LIBRARY_PATH=str(toolchain / "lib"))
    return {Path(path) for path in re.findall(r"=> (/.+) \(0x", listing)}


def make_private(binary: Path, symbols: set[str], toolchain: Path) -> None:
    run("strip", "--strip-unneeded", binary)
    contents = binary.read_bytes()
    # auditwheel takes these symbol versions for demands on the host's libstdc++.
    contents = contents.replace(b"GLIBCXX_3.", b"OWN_CXX_3.").replace(b"CXXABI_1.", b"OWNABI_1.")
    # OpenSSL, GnuTLS and Kerberos look for settings and plugins where they were installed. On
    # another machine, any user might be able to make that directory.
    installed = os.fsencode(toolchain)
    binary.write_bytes(contents.replace(installed, b"/nonexistent".ljust(len(installed), b"/")))
    with tempfile.NamedTemporaryFile("w") as names:
        names.writelines(f"{name} {PREFIX}{name}\n" for name in symbols)
        names.flush()
        run("patchelf", "--rename-dynamic-symbols", names.name, binary)
    run("patchelf", "--replace-needed", RUNTIME, OUR_RUNTIME, binary)


def copy_licenses(libraries: set[Path], toolchain: Path, target: Path) -> None:
    carried = {str(library.relative_to(toolchain)) for library in libraries}
    lines = ["This wheel carries these conda-forge packages, with their symbols renamed.", ""]
    for record in sorted(toolchain.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        name, files = package["name"], package["files"]
        if name not in HEADER_ONLY and carried.isdisjoint(files):
            continue
        lines.append(f"{name} {package['version']} ({package['build']}): {package['license']}")
        # GCC's packages install their texts. The others' stay in micromamba's cache.
        installed = [toolchain / file for file in files if file.startswith("share/licenses/")]
        cached = Path(package["extracted_package_dir"], "info/licenses")
        shutil.copytree(installed[0].parent if installed else cached, target / name)
    (target / "README").write_text("\n".join(lines) + "\n")


def prepare_libraries(loaded: set[Path], toolchain: Path, work: Path) -> set[str]:
    """Fills work/lib and work/licenses, and returns the symbols that were renamed."""
    carried = {p for p in loaded if p.is_relative_to(toolchain) and p.name not in FROM_THE_HOST}
    symbols = set().union(*map(defined_symbols, carried))
    symbols -= set().union(*map(defined_symbols, loaded - carried))
    (work / "lib").mkdir()
    for library in carried:
        copy = work / "lib" / library.name.replace(RUNTIME, OUR_RUNTIME)
        shutil.copy(library, copy)
        make_private(copy, symbols, toolchain)
    copy_licenses(carried, toolchain, work / "licenses")
    return symbols


def binaries_in(tree: Path) -> list[Path]:
    return [*tree.glob("tensorferry/_core*.so"), tree / "tensorferry/bin/tensorferry"]


def main(toolchain: Path, out: Path, *wheels: Path) -> None:
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        trees = []
        for wheel in wheels:
            run("wheel", "unpack", "--dest", work / wheel.stem, wheel)
            trees += (work / wheel.stem).iterdir()
        symbols = prepare_libraries(loaded_by(binaries_in(trees[0]), toolchain), toolchain, work)
        for tree in trees:
            for binary in binaries_in(tree):
                templates = {name for name in defined_symbols(binary) if name.startswith("_Z")}
                make_private(binary, symbols | templates, toolchain)
            shutil.copytree(work / "licenses", next(tree.glob("*.dist-info")) / "licenses/vendored")
            run("wheel", "pack", "--dest-dir", tree.parent, tree)
            repair = ["auditwheel", "repair", "--plat", PLATFORM, "--only-plat"]
            repair += ["--wheel-dir", str(tree.parent / "repaired")]
            run(*repair, *tree.parent.glob("*.whl"), AUDITWHEEL_LD_LIBRARY_PATH=str(work / "lib"))
            (repaired,) = tree.parent.glob("repaired/*.whl")
            print(shutil.copy(repaired, out))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
