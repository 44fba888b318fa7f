"""Random generators of every kind, read and set alike. None of it imports torch."""

import random
import sys
from typing import Any

from trainmon.runtime import loaders


def is_generator(thing: object) -> bool:
    kinds: tuple[type, ...] = ()
    if numpy := sys.modules.get("numpy"):
        kinds += numpy.random.Generator, numpy.random.RandomState
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    is_system = isinstance(thing, random.SystemRandom)  # which has no state
    return isinstance(thing, (random.Random, *kinds)) and not is_system


def get_state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    is_torch = hasattr(generator, "initial_seed")
    return generator.get_state() if is_torch else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def global_generators() -> dict[str, Any]:
    """Those of Python, NumPy and torch, as far as the script has begun to use them."""
    generators: dict[str, Any] = {"python": random}
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = numpy.random.mtrand._rand
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
        for index, generator in enumerate(torch.cuda.default_generators):
            generators[f"cuda:{index}"] = generator
    return generators


def start_cuda() -> None:
    """Its generators exist only from then on. This makes no context on any device."""
    if (cuda := sys.modules["torch"].cuda).is_available():
        cuda.init()


def generators_of(loader: object) -> list[Any]:
    """Those that a loader, its samplers and its dataset hold as attributes, in a fixed order."""
    held = (v for part in loaders.parts(loader) for v in getattr(part, "__dict__", {}).values())
    return list({id(value): value for value in held if is_generator(value)}.values())
