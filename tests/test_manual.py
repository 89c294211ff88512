"""The manual's examples run. Those of one page follow each other in one program, after `programs/manual_setup.py`."""

import re
import runpy
import tempfile
from pathlib import Path

import pytest
from support import PROGRAMS, run_apart, write

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(p.read_text())]


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    source = "\n".join([(PROGRAMS / "manual_setup.py").read_text(), *EXAMPLE.findall(page.read_text())])
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        _, errors = run_apart(write(tmp_path / "examples.py", source), cwd=tmp_path, env={"RAY_TMPDIR": short})
    assert "Traceback" not in errors


def test_the_api_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "api_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/api_page.py"
