"""A library's process: python -m bench.peers LIBRARY JOB TASK. It answers each line of JSON with another."""

import importlib
import json
import sys
from functools import partial

import torch

from bench.peers import Task
from fastrec.bench import measure

library, job, task = sys.argv[1:]
answers, sys.stdout = sys.stdout, sys.stderr
torch.set_num_threads(2)
torch.empty(
    31 << 20, dtype=torch.uint8
)  # spares every library the page faults that fastrec.ops avoids by this
# The first step of a process loads code and starts threads. Only a library's first form would pay for that.
layer = torch.nn.TransformerEncoderLayer(64, 1, 64)
layer(torch.randn(16, 16, 64)).sum().backward()
torch.optim.Adam(layer.parameters(), fused=True).step()
forms = getattr(importlib.import_module(f"bench.peers.{library}"), job)(Task(*json.loads(task)))
print(json.dumps(list(forms)), file=answers, flush=True)
for line in sys.stdin:
    form, args, memory = json.loads(line)
    figure = (measure.growth if memory else measure.timed)(partial(forms[form], *args))
    print(json.dumps(figure), file=answers, flush=True)
