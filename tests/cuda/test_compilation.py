import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.triton


# Cards of capability 8.6 and 8.9 run the sm_80 shapes, with the least shared memory.
@pytest.mark.parametrize(("capability", "shared_limit_bytes"), [(80, 99 << 10), (90, 227 << 10)])
def test_every_kernel_compiles_and_fits(capability, shared_limit_bytes, pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.compile_only", str(capability)]
    shared_bytes = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    kernels = {"_activate", "_attend", "_merge", "_move", "_normalise", "_rope", "_sample"}
    rarer = {"_decode", "_multiply", "_convolve", "_save_history", "_recur", "_gate"}
    assert shared_bytes.keys() == kernels | (rarer if capability == 80 else set())
    assert max(shared_bytes.values()) <= shared_limit_bytes
