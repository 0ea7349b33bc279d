"""`tfdist run`: starts a script on several workers of this host, and ends them all together.

Read `command.py` first, which turns the command line into a `Job`, and then `job.py`.

    launcher ── (Open MPI's mpiexec) ── supervisor ── script_runner.py, running the user's script

Each worker has a supervisor for a parent, which ends its descendants even if the launcher is
killed. It also tells what an mpiexec would hide: which worker ended and how, and whose output is
whose. They talk through files and FIFOs in a private folder.
"""
