"""What the process that ranks are forked from imports, so that no rank has to."""

import gc
import importlib
from contextlib import suppress

MODULES = (
    *("pytest", "ml_dtypes", "safetensors.torch", "torchdata.stateful_dataloader"),
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.run"),
    *("casckpt._codec", "casckpt._run.run", "casckpt._state.frameworks.torch", "casckpt.integrations.dcp"),
    *("tests.helpers.commands", "tests.helpers.launching", "tests.helpers.mishaps", "tests.helpers.nodes"),
)

for module in MODULES:
    with suppress(ImportError):  # The tests that need it say so.
        importlib.import_module(module)
gc.freeze()  # Or each rank would scan, and so copy, all that was imported.
