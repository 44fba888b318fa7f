"""Wires the watch into a process. It is quick, as every Python under `trainmon run` calls it."""

from functools import cache, partial
from types import ModuleType

from trainmon.launcher import frameworks
from trainmon.launcher.options import Options
from trainmon.launcher.patching import Patches, wrap
from trainmon.launcher.watch import Watch


@cache
def install() -> Watch:
    watch, patches = Watch(Options.inherited()), Patches()

    def hook_torch(torch: ModuleType) -> None:
        from trainmon.launcher.hooks import Hooks

        hooks = Hooks(watch, torch)
        patches.add("torchdata.stateful_dataloader", lambda m: hooks.follow(m.StatefulDataLoader))

    patches.add("torch", partial(watch.attempt, hook_torch))
    patches.add("transformers.trainer", partial(frameworks.hook_transformers, watch))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.add(package, partial(frameworks.hook_lightning, watch))
    patches.add("trainmon.recorder", lambda m: wrap(m.Recorder, "__init__", watch.around_recorder))
    patches.add("multiprocessing.process", lambda m: wrap(m.BaseProcess, "run", watch.around_main))
    return watch
