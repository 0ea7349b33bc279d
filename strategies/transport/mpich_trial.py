"""The program with which `mpich.py` tries MPI between the hosts. It exits with 0 if that works.

Usage: python mpich_trial.py WORKERS SECONDS PATH...
"""

import signal
import sys

if __name__ == "__main__":
    size = int(sys.argv[1])
    signal.alarm(int(sys.argv[2]))  # In case its worker is killed meanwhile.
    sys.path[:] = sys.argv[3:]
    from mpi4py import MPI

    from strategies.transport import sockets

    world = MPI.COMM_WORLD
    if world.size != size or world.alltoall([world.rank] * size) != list(range(size)):
        sys.exit(f"MPI sees {world.size} of {size} workers")
    sockets.free_at_close({sockets.local_port(held) for held in sockets.listeners()})
