"""On PyPI, the name `tensorferry` belongs to an unrelated project."""

import re
import subprocess
import sys

from helpers import ROOT, run

# What pip would look up on PyPI under that name.
THE_OTHER_PROJECT = re.compile(r"pip install[^`\n]* ['\"]?tensorferry(?![-_/\w])")


def test_the_distribution_has_a_name_of_its_own():
    assert '[project]\nname = "tensorferry-transport"\n' in (ROOT / "pyproject.toml").read_text()


def test_nothing_advises_installing_the_other_project():
    code = "import sys; sys.modules['grpc'] = None; import tensorferry.client"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    texts = {"the client's error": done.stderr}
    assert "tensorferry-transport" in done.stderr.splitlines()[-1]
    places = ["README.md", "deploy", "docs", "lib"]
    for name in run("grep", "-rlI", "pip install", *places, cwd=ROOT).stdout.splitlines():
        texts[name] = (ROOT / name).read_text()
    assert [name for name, text in texts.items() if THE_OTHER_PROJECT.search(text)] == []
