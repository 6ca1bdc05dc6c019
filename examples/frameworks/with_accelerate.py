"""accelerate on symwin.

accelerate launch --multi_gpu --num_processes 2 examples/frameworks/with_accelerate.py
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from regression import LEARNING_RATE, SAMPLES, STEPS, Regression, dataset, report

import symwin.torch  # noqa: F401 - registers the backend

# Before Accelerator, which would make a group of NCCL or gloo if it found none.
dist.init_process_group("symwin")

accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = Regression()
optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
loader = torch.utils.data.DataLoader(dataset(), SAMPLES // accelerator.num_processes)
parallel, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(STEPS):
    for batch in loader:
        accelerator.backward(parallel(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
report(model)
accelerator.end_training()
