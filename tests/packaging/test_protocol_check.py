import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.packaging


def test_stale_code_and_breaking_changes_fail_the_check(tmp_path):
    for folder in ("proto", "server", "client/turnwire/v1", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "buf.yaml", tmp_path)

    def complaint(script, *arguments):
        done = subprocess.run([sys.executable, f"scripts/{script}", *arguments], cwd=tmp_path, capture_output=True)
        return (done.stdout + done.stderr).decode() if done.returncode else None

    public = tmp_path / "proto/turnwire/v1/tool.proto"
    stored = tmp_path / "server/proto/turnwire_server/session/record.proto"
    original = public.read_text()
    public.write_text(original + "message Novelty {}\n")
    assert "stale: client/turnwire/v1/__init__.py" in complaint("protocol.py", "check")
    assert not complaint("generate.py")
    assert not complaint("protocol.py", "release")
    assert not complaint("protocol.py", "check")

    stored.write_text(stored.read_text() + "message Note { string text = 1; }\n")
    assert not complaint("generate.py")
    assert "make release-protocol" in complaint("protocol.py", "check")
    assert not complaint("protocol.py", "release")

    stored.write_text(stored.read_text().replace("Note { string", "Note { double"))
    assert "breaks what server/proto/ has released" in complaint("protocol.py", "check")
    public.write_text(original)
    assert '"Novelty" was deleted' in complaint("protocol.py", "check")
    assert '"Novelty" was deleted' in complaint("protocol.py", "release")
