"""Holds an unedited torch script after some of its updates, so that a test can interrupt it there.

A file `hold-N` in the folder $HOLDS asks for that after update N. The hold ends once that file goes, or a signal comes.
"""

import importlib.machinery
import os
import select
import signal
import sys
import threading


def hold(optimizer, *_):
    step = int(next(iter(optimizer.state.values()))["step"])
    request = f"{os.environ['HOLDS']}/hold-{step}"
    with open(f"{os.environ['HOLDS']}/updates-{os.environ.get('RANK', 0)}", "a") as updates:
        print(step, file=updates)
    if not os.path.exists(request):
        return
    arrivals, wakeup = os.pipe2(os.O_NONBLOCK)
    if threading.current_thread() is threading.main_thread():
        signal.set_wakeup_fd(wakeup)
    open(f"{request}-by-{os.environ.get('RANK', 0)}-{os.getpid()}", "w").close()
    while os.path.exists(request):
        # Slurm sends SIGCONT before it ends a job.
        if select.select([arrivals], [], [], 0.05)[0] and os.read(arrivals, 1)[0] != signal.SIGCONT:
            break


class HookingOptimizers:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch.optim.optimizer":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            module.register_optimizer_step_post_hook(hold)

        spec.loader.exec_module = execute_and_hook
        return spec


sys.meta_path.insert(0, HookingOptimizers)
