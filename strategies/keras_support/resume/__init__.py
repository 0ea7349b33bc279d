"""Backs up a `fit` that is given `BackupAndRestore`, and resumes it at the step where it stopped.

Read `fit.py` first. It puts callbacks around the user's, which drive the rest:

- `progress.py` follows the run, and turns it into a backup's contents and back.
- `position.py` takes the input back to a step, with `replay.py` and `validation.py`.
- `draws.py` keeps the state of the steps' random numbers.
- `backup.py` reads and writes the files, and `checks.py` refuses those that must not be loaded.
- `csv_logs.py` takes the file of a `CSVLogger` back to the backup.
- `backup_state.py` and `python_state.py` get and set what Keras's file of weights leaves out.
"""
