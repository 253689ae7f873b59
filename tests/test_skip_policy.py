import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIP_IN_TEST = "def test_it(): pytest.skip('no data')"
SKIP_IN_FIXTURE = "@pytest.fixture\ndef data(): pytest.skip('no data')\ndef test_it(data): pass"
SKIP_MODULE = "pytest.skip('no data', allow_module_level=True)"


@pytest.mark.parametrize(
    ("source", "ci_variable", "should_fail"),
    [
        (SKIP_IN_TEST, "true", True),
        (SKIP_IN_FIXTURE, "true", True),
        (SKIP_MODULE, "true", True),
        (f"@pytest.mark.gpu\n{SKIP_IN_TEST}", "true", False),
        (SKIP_IN_TEST, "", False),
    ],
)
def test_a_skip_fails_in_ci_unless_the_test_needs_a_gpu(tmp_path, source, ci_variable, should_fail):
    (tmp_path / "test_example.py").write_text(f"import pytest\n{source}\n")
    variables = {"CI": ci_variable, "PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "skip_policy"],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )

    assert (process.returncode != 0, "CI allows skips only" in process.stdout) == (should_fail, should_fail)
