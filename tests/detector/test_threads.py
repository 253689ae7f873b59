import subprocess
import sys

FIRST_USE_ON_MANY_THREADS = """
import sys, threading
import fishray.detector.backends.openvino_backend
import numpy, openvino

def use():
    together.wait()
    openvino.Type.f32.to_dtype()
    openvino.Tensor(numpy.zeros(1, numpy.float32)).data

sys.setswitchinterval(1e-6)
together = threading.Barrier(8)
threads = [threading.Thread(target=use) for _ in range(8)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print("finished")
"""


def test_threads_that_first_use_openvino_together_do_not_deadlock():
    program = [sys.executable, "-c", FIRST_USE_ON_MANY_THREADS]

    assert subprocess.run(program, capture_output=True, text=True, timeout=60).stdout == "finished\n"
