"""The `tfdist` command and `strategies.launch`, with a folder or a file for each command.

Read `main.py` first, which picks the command. `profile.py` writes the report of `run --profile`.
TensorFlow is imported only in the workers, so every command starts quickly.
"""
