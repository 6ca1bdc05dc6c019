"""DeepSpeed's ZeRO on symwin.

deepspeed --num_gpus 2 examples/frameworks/with_deepspeed.py
"""

import deepspeed
import torch
import torch.distributed as dist
from regression import LEARNING_RATE, SAMPLES, STEPS, Regression, dataset, report

import symwin.torch  # noqa: F401 - registers the backend

deepspeed.init_distributed("symwin")

model = Regression()
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), LEARNING_RATE),
    training_data=dataset(),
    config={
        "train_batch_size": SAMPLES,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1 << 20},
        "zero_allow_untested_optimizer": True,
    },
)
for _ in range(STEPS):
    for batch in loader:
        engine.backward(engine(**{name: x.to(engine.device) for name, x in batch.items()})["loss"])
        engine.step()
report(model)
dist.destroy_process_group()
