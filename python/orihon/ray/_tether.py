"""`_tether.py PARENT_PID PROGRAM ARGUMENT...` becomes a program that dies with its parent.

It is a script because `preexec_fn` can deadlock in a parent with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A parent that died before the call above sends no signal.
    if os.getppid() == int(parent):
        os.execv(command[0], command)
