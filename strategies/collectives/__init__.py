"""All-reduce, all-gather and the other collectives, written once for all transports.

Read `communicator.py` first. It combines a `request.Request` from each replica: within the process
in `local.py`, between workers in `host.py`, or between GPUs in `nccl.py`.
"""
