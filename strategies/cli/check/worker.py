"""Runs the user's script as one worker of `tfdist check`.

Nothing imports TensorFlow before the script does, as that may first set its environment.

Usage: python -m strategies.cli.check.worker FOLDER STEPS STANDS_FOR (SCRIPT | -m MODULE) ARGS...
"""

import random
import sys
from pathlib import Path

import numpy as np
import wrapt

from strategies.cli.run.script_runner import run_as_main


def main(folder: str, steps: str, stands_for: str, *command: str) -> None:
    def start_recording(_: object) -> None:
        from strategies.cli.check.recorder import Recorder

        Recorder(Path(folder), int(steps), int(stands_for)).install()

    random.seed(0)  # Keras takes its default seeds from here.
    np.random.seed(0)
    wrapt.register_post_import_hook(lambda tf: tf.random.set_seed(0), "tensorflow")
    wrapt.register_post_import_hook(start_recording, "strategies.base")
    run_as_main(list(command))


if __name__ == "__main__":
    main(*sys.argv[1:])
