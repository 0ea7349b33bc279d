"""The jobs of `worker.py` under PyTorch's DistributedDataParallel, with Gloo and a fused Adam."""

import json
import sys

from timing import MIB, RANK, ROWS, median_ms  # isort: skip  It must pin the process first.

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make_model(name):
    """Returns a model, its optimizer, and one worker's input."""
    if name == "embed":
        model = nn.Sequential(nn.EmbeddingBag(100_000, 64, sparse=True), nn.Linear(64, 1))
        return model, torch.optim.SGD(model.parameters(), 0.01), torch.randint(100_000, (ROWS, 32))
    if name == "attention":
        stack = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)]
        x = torch.randn(ROWS, 32, 128)
    else:
        depth, width = {"mlp": (4, 1024), "deep": (60, 64)}[name]
        stack = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())]
        x = torch.randn(ROWS, width)
    model = nn.Sequential(*stack)
    return model, torch.optim.Adam(model.parameters(), 1e-4, fused=True), x


def training_step(name, is_sharded):
    model, optimizer, x = make_model(name)
    if is_sharded:
        mesh = init_device_mesh("cpu", (2,))
        for module in (*(layer for layer in model if list(layer.parameters())), model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    else:
        model = nn.parallel.DistributedDataParallel(model)

    def step():
        optimizer.zero_grad()
        (model(x) - 0.5).square().mean().backward()
        optimizer.step()

    return step


def measure(job):
    mode, what, count = job.split(":")
    if what[0].isdigit():
        value = torch.zeros(int(what) * MIB // 4)
        return median_ms(lambda: distributed.all_reduce(value), int(count))
    return median_ms(training_step(what, is_sharded=mode == "fsdp"), int(count))


def main(address, *jobs):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"tcp://{address}", world_size=2, rank=RANK)
    results = {job.rpartition(":")[0]: measure(job) for job in jobs}
    if RANK == 0:
        print("RESULT", json.dumps(results), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
