"""Starting a second Python process. Not with multiprocessing, which would run the user's script again."""

import os
import signal
import subprocess
import sys


def start_python(
    module: str, function: str, *descriptors: int, stdin: int = subprocess.DEVNULL, stdout: int = 2
) -> subprocess.Popen[bytes]:
    """The function is called with the descriptors, which the process inherits. It prints to our stderr."""
    imports = f"import gc; gc.disable(); from {module} import {function}; gc.freeze(); gc.enable()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"{imports}; {function}(*{descriptors})"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(each) or "." for each in sys.path)},
        stdin=stdin,
        stdout=stdout,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C must not look like a crash
    )


def describe_exit(code: int) -> str:
    return str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"
