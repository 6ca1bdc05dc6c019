"""Lightning on symwin.

python examples/frameworks/with_lightning.py    # Lightning starts a second rank itself
torchrun --nproc-per-node 4 examples/frameworks/with_lightning.py
"""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from regression import LEARNING_RATE, SAMPLES, STEPS, Regression, dataset, report

import symwin.torch  # noqa: F401 - registers the backend


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Regression()

    def training_step(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.model(**batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="symwin"),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
    max_epochs=STEPS,
    barebones=True,
)
module = Module()
trainer.fit(module, torch.utils.data.DataLoader(dataset(), SAMPLES // trainer.world_size))
report(module.model)
