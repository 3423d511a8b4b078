"""What `torch.compile` means for logging and for resuming."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from restrike.compat.lightning import pl


def uncompiled(model: object) -> object:
    """The module inside a `torch.compile` wrapper, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def reached_recompile_limit() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    reasons = dynamo.counters.get("unimplemented", ()) if dynamo else ()
    return any(re.search("(recompile|cache_size).limit", reason) for reason in reasons)


@contextmanager
def logging_outside_graphs(module: pl.LightningModule) -> Iterator[None]:
    """Tracing `self.log` fails. Lightning puts compiled steps on the instance, so an untraced `log` goes there too."""
    needed = module._compiler_ctx is not None and hasattr(torch, "compiler")
    names = [name for name in ("log", "log_dict") if needed and name not in vars(module)]
    vars(module).update({name: torch.compiler.disable(getattr(module, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(module)[name]
