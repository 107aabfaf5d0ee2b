"""Installs packages of conda-forge into a folder, with no conda: it needs only py-rattler."""

import argparse
import asyncio
import json
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str], with_dependencies: bool) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    wanted = [rattler.MatchSpec(it) for it in specs]
    records = [it for it in records if with_dependencies or any(w.matches(it) for w in wanted)]
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def keep_licences(prefix: Path) -> None:
    """Puts each where Debian would, for the notices in detfuse's packages."""
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        files = sorted(Path(package["extracted_package_dir"], "info/licenses").rglob("*"))
        if texts := [it.read_bytes() for it in files if it.is_file()]:
            folder = prefix / "share/doc" / package["name"]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "copyright").write_bytes(b"\n".join(texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-deps", action="store_true")
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    args = parser.parse_args()
    asyncio.run(install(args.prefix.absolute(), args.specs, not args.no_deps))
    keep_licences(args.prefix)


if __name__ == "__main__":
    main()
