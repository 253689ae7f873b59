import os
import subprocess
import sys

CALLEE = """
from fishray.jit import kernel
FACTOR = {factor}
@kernel
def scale_value(value):
    return value {operator} FACTOR
"""
CALLER = """
from callee import scale_value
from fishray.jit import entry_point
@entry_point
def call(value):
    return scale_value(value)
print(call(10), "cached" if call.stats.cache_hits else "compiled")
"""


def test_an_edit_in_another_file_invalidates_the_cache(tmp_path, pytestconfig):
    def run_caller(factor, operator):
        (tmp_path / "callee.py").write_text(CALLEE.format(factor=factor, operator=operator))
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"], env=environment, text=True)

    (tmp_path / "caller.py").write_text(CALLER)
    assert run_caller(2, "*") == "20 compiled\n"
    assert run_caller(2, "*") == "20 cached\n"
    assert run_caller(3, "*") == "30 compiled\n"
    assert run_caller(3, "+") == "13 compiled\n"


def test_a_read_only_installation_uses_the_user_cache_directory(tmp_path, pytestconfig):
    (tmp_path / "callee.py").write_text(CALLEE.format(factor=2, operator="*"))
    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "__pycache__").touch()  # a file blocks the directory even for root, unlike permissions
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "XDG_CACHE_HOME": str(tmp_path / "user")}
    environment.pop("NUMBA_CACHE_DIR", None)

    outputs = [subprocess.check_output([sys.executable, tmp_path / "caller.py"], env=environment) for _ in range(2)]

    assert outputs == [b"20 compiled\n", b"20 cached\n"]
