"""One worker of a whole job under DDP: whole_job_torch.py JOB FOLDER ADDRESS eager|compiled."""

import sys
import time
from pathlib import Path

from timing import RANK  # isort: skip  It must pin the process first.

import numpy as np
import torch
from PIL import Image
from torch import nn
from whole_job_data import EPOCHS, IDS, SIDE, STEPS, WORDS, arrays, report


class Residual(nn.Sequential):
    def forward(self, h: torch.Tensor) -> torch.Tensor:
        return h + super().forward(h)


class Causal(nn.TransformerEncoderLayer):
    def forward(self, h: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(32)
        return super().forward(h, mask, is_causal=True)


def unit(before: int, width: int, stride: int = 1) -> nn.Module:
    """Its batch norm sees one worker's rows, as `SyncBatchNorm` does not run on CPUs."""
    convolution = nn.Conv2d(before, width, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())


def make_model(job: str) -> nn.Module:
    if job == "text":
        blocks = (Causal(128, 4, 512, batch_first=True) for _ in range(4))
        return nn.Sequential(nn.Embedding(WORDS, 128), *blocks, nn.Linear(128, WORDS))
    if job == "clicks":
        hidden = nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        table = nn.Embedding(IDS, 32, sparse=True)
        return nn.Sequential(table, nn.Flatten(), *hidden, nn.Linear(128, 2))
    model = nn.Sequential()
    for before, width in ((3, 32), (32, 64), (64, 128)):
        model.extend([unit(before, width, 2), Residual(unit(width, width), unit(width, width))])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, 2)])
    return model.to(memory_format=torch.channels_last)


def photos(paths: np.ndarray) -> torch.Tensor:
    images = [np.array(Image.open(path).resize((SIDE, SIDE), Image.BILINEAR)) for path in paths]
    flipped = np.stack([image[:, :: np.random.choice([1, -1])] for image in images])
    return torch.from_numpy(flipped).permute(0, 3, 1, 2) / 255


def main(job: str, folder: str, address: str, mode: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"tcp://{address}", rank=RANK, world_size=2)
    if job == "photos":
        x = np.array(sorted(Path(folder, str(RANK)).glob("*/*.jpg")))
        y = np.array([int(path.parent.name) for path in x])
    else:
        x, y = (array[RANK::2] for array in arrays(job))
    is_sparse = job == "clicks"
    model = nn.parallel.DistributedDataParallel(
        make_model(job), gradient_as_bucket_view=not is_sparse
    )
    if is_sparse:
        optimizer = torch.optim.Adagrad(model.parameters(), 0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
    forward, ends = torch.compile(model) if mode == "compiled" else model, []
    for _ in range(EPOCHS):
        for rows in np.random.permutation(len(y)).reshape(STEPS, -1):
            logits = forward(photos(x[rows]) if job == "photos" else torch.from_numpy(x[rows]))
            optimizer.zero_grad()
            labels = torch.from_numpy(y[rows]).flatten()
            nn.functional.cross_entropy(logits.flatten(0, -2), labels).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    torch.distributed.barrier()
    report(ends)


if __name__ == "__main__":
    main(*sys.argv[1:])
