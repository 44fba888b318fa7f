"""Changes a library once the script has imported it.

Importing it sooner would fix what a script still means to set, such as OMP_NUM_THREADS.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Method = Callable[..., Any]
Patch = Callable[[ModuleType], object]


def wrap(owner: object, name: str, around: Method) -> Method:
    """From now on, `owner.name(...)` calls `around(plain, ...)`."""
    plain = getattr(owner, name)

    @wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(plain, *args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper


class Patches:
    """A finder for `sys.meta_path`, which leaves the finding to the others."""

    def __init__(self) -> None:
        self._waiting: dict[str, Patch] = {}
        sys.meta_path.insert(0, self)

    def add(self, name: str, patch: Patch) -> None:
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            self._waiting[name] = patch

    def apply(self, name: str) -> None:
        if patch := self._waiting.pop(name, None):
            patch(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finds = (finder.find_spec for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, (find(name, path, target) for find in finds)), None)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec, self.apply)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, spec: ModuleSpec, then: Callable[[str], None]) -> None:
        self._spec, self._then = spec, then
        self._plain: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._plain
        self._plain.exec_module(module)
        self._then(self._spec.name)
