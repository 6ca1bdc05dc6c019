"""The recipes for training frameworks give what one process of plain torch gives, each under its
framework's own launcher.
"""

import importlib.util
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .moe_model import batch, plain_model

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"
# On the CPU, DeepSpeed would first compile collectives of its own, for minutes.
WITHOUT_DEEPSPEEDS_OWN = """
import deepspeed, runpy, sys
deepspeed.ops.__compatible_ops__.clear()
runpy.run_path(sys.argv[1], run_name="__main__")
"""
LAUNCHERS = {
    "transformers": "-m symwin run -n {size} -- {python}",
    "accelerate": "-m accelerate.commands.launch --multi_gpu --num_processes {size} "
    "--main_process_port {port}",
    "lightning": "",
    "deepspeed": "-m deepspeed.launcher.runner --num_gpus {size} --master_port {port} "
    "--no_local_rank --no_python {python}",
}


def launch(package, size, *arguments):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        values = {"size": size, "port": free.getsockname()[1], "python": sys.executable}
    command = [sys.executable, *(word.format(**values) for word in LAUNCHERS[package].split())]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["DS_ACCELERATOR"] = "cpu"
    environment["PYTHONPATH"] = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    return subprocess.check_output([*command, *arguments], text=True, env=environment)


@pytest.mark.parametrize("package", ["transformers", "accelerate", "lightning", "deepspeed"])
def test_each_recipe_reaches_the_loss_of_one_process(package, tmp_path):
    problem = runpy.run_path(EXAMPLES / "regression.py")
    model, samples = problem["Regression"](), torch.utils.data.default_collate(problem["dataset"]())
    optimizer = torch.optim.SGD(model.parameters(), problem["LEARNING_RATE"])
    for _ in range(problem["STEPS"]):
        optimizer.zero_grad()
        model(**samples)["loss"].backward()
        optimizer.step()

    example = EXAMPLES / f"with_{package.replace('transformers', 'trainer')}.py"
    prelude = ["-c", WITHOUT_DEEPSPEEDS_OWN] * (package == "deepspeed")
    output = launch(package, 2, *prelude, example, tmp_path)
    losses = [float(loss) for loss in re.findall(r"on symwin: loss ([\d.]+)", output)]
    assert losses == pytest.approx([model(**samples)["loss"].item()] * 2, abs=2e-4)


@pytest.mark.parametrize("size", [2, 4])
def test_trainer_saves_and_resumes_all_experts(size, tmp_path):
    from safetensors.torch import load_file

    launch("transformers", size, Path(__file__).with_name("trainer_moe.py"), tmp_path)
    plain = plain_model(5)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-4, weight_decay=0)
    for _ in range(4):
        optimizer.zero_grad()
        (plain(batch(0, "cpu")) - 1).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(plain.state_dict()))
