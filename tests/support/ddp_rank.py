"""One of two data-parallel processes: `python ddp_rank.py FOLDER RANK`."""

import sys
from pathlib import Path

import torch

import convplan.torch


class Model(torch.nn.Sequential):
    def forward(self, x):  # Dynamo would skip one of PyTorch's own
        return super().forward(x)


folder, rank = Path(sys.argv[1]), int(sys.argv[2])
torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)
models, x = torch.load(folder / "work", weights_only=False)
for way, model in models.items():
    parallel, share = torch.nn.parallel.DistributedDataParallel(Model(model), bucket_cap_mb=1), x.chunk(2)[rank]
    if way == "compile":
        parallel = torch.compile(parallel, backend="convplan")
    for _ in range(2):  # the second step uses the buckets that the first one arranged
        parallel.zero_grad()
        torch.nn.functional.mse_loss(parallel(share), share).backward()
    if way == "compile":
        assert (text := convplan.torch.explain(parallel, share)).count("1 network") > 1, text
    torch.save(tuple(parameter.grad for parameter in model.parameters()), folder / f"{way}{rank}")
torch.distributed.destroy_process_group()
