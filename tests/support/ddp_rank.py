"""One of two data-parallel processes: `python ddp_rank.py FOLDER RANK`."""

import sys
from pathlib import Path

import torch

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)
model, x = torch.load(folder / "work", weights_only=False)
parallel, share = torch.nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank]
for _ in range(2):  # the second step uses the buckets that the first one arranged
    parallel.zero_grad()
    torch.nn.functional.mse_loss(parallel(share), share).backward()
torch.save(tuple(parameter.grad for parameter in model.parameters()), folder / f"gradients{rank}")
torch.distributed.destroy_process_group()
