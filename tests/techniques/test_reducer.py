"""With several ranks and step in backward, a gradient's sum travels while the backward pass goes on."""

from contextlib import ExitStack

import torch
from torch import nn

from nbmem import Recipe, hardware
from nbmem.memory.device import Device
from nbmem.memory.process_group import ProcessGroup
from nbmem.run_plan import Plan
from nbmem.techniques.apply import Layout
from nbmem.training.engines.whole import Engine


def test_each_sum_is_waited_for_only_once_the_next_gradient_is_ready():
    events = []

    class Logged(ProcessGroup):
        """Layer n has n + 1 rows, so a gradient's length tells whose it is."""

        def start_sum(self, tensor):
            if tensor.ndim < 2:
                return lambda: None
            events.append(f"start {len(tensor) - 1}")
            return lambda: events.append(f"wait {len(tensor) - 1}")

    model = nn.Sequential(*(nn.Linear(max(1, index), index + 1, bias=False) for index in range(3)))
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    plan = Plan(Recipe(step_in_backward=True).decided())
    with ExitStack() as undo:
        engine = Engine(Layout(model), plan, Device(hardware.this_cpu(), ranks=Logged(count=2)), before.__getitem__)
        undo.callback(engine.close)
        engine.updater.backward(model(torch.ones(1, 1)).sum(), last=True)
        assert events == ["start 2", "start 1", "wait 2", "start 0", "wait 1", "wait 0"]
        for name, weight in model.named_parameters():
            assert weight.grad is None and not torch.equal(weight, before[name])
