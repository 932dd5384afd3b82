"""Keep the protocol's promises: `check` that generated code is current and nothing released is broken, or `release`.

Each proto module keeps an image of itself as last released. It must be brought up to date with every change, and
`release` refuses a breaking one, so each commit is held to the one before it, with or without git's history.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUF = Path(sysconfig.get_path("scripts")) / "buf"
IMAGES = {module: ROOT / module / "released.binpb" for module in ("proto", "server/proto")}


def generated(root: Path) -> dict[Path, bytes]:
    files = [*root.glob("client/turnwire/v1/*.py*"), *root.glob("server/turnwire_server/**/*_pb2*.py*")]
    return {file.relative_to(root): file.read_bytes() for file in files if file.suffix in (".py", ".pyi")}


def refuse_stale_code() -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for source in (*IMAGES, "scripts"):
            shutil.copytree(ROOT / source, copy / source)
        (copy / "client").mkdir()
        subprocess.run([sys.executable, copy / "scripts/generate.py"], check=True)
        differences = generated(copy).items() ^ generated(ROOT).items()
    if differences:
        names = ", ".join(sorted({str(name) for name, _ in differences}))
        sys.exit(f"Generated code is stale: {names}. Run `make generate`, and delete what no proto file makes.")


def refuse_breaks() -> None:
    for module, image in IMAGES.items():
        if image.exists() and subprocess.run([BUF, "breaking", module, "--against", image], cwd=ROOT).returncode:
            sys.exit(f"This change breaks what {module}/ has released. Add to it instead.")


def build(module: str) -> bytes:
    return subprocess.check_output([BUF, "build", module, "--exclude-source-info", "--output", "-"], cwd=ROOT)


def check() -> None:
    refuse_breaks()
    refuse_stale_code()
    if not any(image.exists() for image in IMAGES.values()):
        print("The protocol is not released yet, so there is nothing to break.")
    elif any(not image.exists() or image.read_bytes() != build(module) for module, image in IMAGES.items()):
        sys.exit("The protocol has grown. Run `make release-protocol`, so that the additions are protected too.")


def release() -> None:
    refuse_breaks()
    for module, image in IMAGES.items():
        image.write_bytes(build(module))


if __name__ == "__main__":
    {"check": check, "release": release}[sys.argv[1]]()
