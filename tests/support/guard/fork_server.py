"""Starts Ray's workers as forks of one process that has already imported torch and Ray.

Those imports take seconds in each of the fifty workers that the cluster tests start. With
$FORK_SERVER set to a folder, a new worker hands its arguments, environment and standard streams to
the server there, and only waits for the fork that runs in its place.

The fork is not the raylet's child, so it leaves a file RAYLET_PID-PID in that folder.
"""

import gc
import os
import pickle
import runpy
import signal
import socket
import sys
import traceback
from importlib import import_module
from pathlib import Path

VARIABLE = "FORK_SERVER"
PRELOADED = ["specray.serve.app", "ray.serve._private.replica", "ray.serve._private.controller"]


def worker_arguments():
    """This process's `sys.argv` as a Ray worker, or None if it is none."""
    arguments = sys.orig_argv[1:]
    # Without a runtime_env to apply, setup_worker.py would import Ray only to start the next.
    plain = not any(each.startswith("--serialized-runtime-env-context") for each in arguments)
    if plain and arguments and arguments[0].endswith("setup_worker.py"):
        arguments = [each for each in arguments[1:] if not each.startswith("--language")]
    return arguments if arguments and arguments[0].endswith("default_worker.py") else None


def hand_over():
    """Returns only in a process that is no Ray worker."""
    if arguments := worker_arguments():
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(f"{os.environ[VARIABLE]}/socket")
            socket.send_fds(server, [b"."], [0, 1, 2])
            server.sendall(pickle.dumps((arguments, dict(os.environ), Path.cwd(), os.getppid())))
            server.recv(1)  # returns when the fork has ended
        os._exit(0)


def become_worker(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()  # the raylet may kill a worker's process group
    for target, source in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(source, target)
    sys.argv, environment, folder, raylet_pid = pickle.load(connection.makefile("rb"))
    Path(os.environ[VARIABLE], f"{raylet_pid}-{os.getpid()}").touch()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    reread_gpu_mask()
    runpy.run_path(sys.argv[0], run_name="__main__")


def reread_gpu_mask():
    """Ray reads $CUDA_VISIBLE_DEVICES when it is imported, but each node has its own."""
    from ray._private import utils, worker

    worker.global_worker.original_visible_accelerator_ids = utils.get_visible_accelerator_ids()


def serve(listener):
    for name in PRELOADED:
        import_module(name)
    gc.freeze()  # or each fork's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    become_worker(connection)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
