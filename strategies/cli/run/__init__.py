"""`tfdist run`: starts a script on several workers of this host, and ends them all together.

Read `command.py` first, which turns the command line into a `Job`, and then `job.py`.

    launcher ── (mpiexec) ── supervisor ── script_runner.py, running the user's script

Each worker has a supervisor for a parent, because mpiexec hides what the launcher needs: which
worker ended and how, whose output is whose, and a way to signal a worker without ending the job.
They talk through files and FIFOs in a private folder.
"""
