"""The Trainer's output folder: which `checkpoint-N` are complete, and how one is replaced."""

import json
import re
import shutil
from collections.abc import Set
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trainmon.integrations.ownership import Claim, Found, Origin, explain, of_run, read_claim
from trainmon.integrations.tensor_files import is_cut_short

# A plain entry among the callbacks' states in trainer_state.json. As an ExportableState, the
# callback would make the Trainer raise at its first save after resuming an older checkpoint.
STATE_KEY = "trainmon"
_ASIDE = "_replaced-"
_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-\d+")
_TENSORS = (".safetensors", ".bin", ".pt", ".pth", ".distcp")
_BESIDE_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")


def latest(args: Any) -> str | None:
    """Every rank that saves has a say, since with `save_on_each_node` each has its own disk."""
    folder, own = OutputFolder(args.output_dir, args), None
    if args.should_save:
        folder.mend()
        found, incomplete = folder.scan(strict=True)
        own = [each.name for each in of_run(found, read_claim(str(folder.path)))]
    first, *rest = (names for names in gather_object([own]) if names is not None)
    shared = [name for name in first if all(name in names for names in rest)]
    chosen = str(folder.path / shared[-1]) if shared else None
    if args.process_index == 0:
        explain(chosen, [each.path for each in of_run(found, None)], map(str, incomplete))
    return chosen


class OutputFolder:
    def __init__(self, path: str, args: Any) -> None:
        self.path, self._args = Path(path), args

    def checkpoint(self, step: int) -> Path:
        return self.path / f"{PREFIX_CHECKPOINT_DIR}-{step}"

    def scan(self, *, strict: bool = False) -> tuple[list[Found], list[Path]]:
        """The complete checkpoints, and the incomplete. Unless `strict`, skips the unreadable."""
        paths = sorted(p for p in self.path.glob("*") if _NAME.fullmatch(p.name) and p.is_dir())
        found: dict[Path, Found | None] = {}
        for path in paths:
            with nullcontext() if strict else suppress(OSError):
                found[path] = self._read(path)
        return list(filter(None, found.values())), [path for path in found if not found[path]]

    def set_aside(self, checkpoint: Path) -> None:
        """The Trainer overwrites file by file, so a kill would leave a mix of two saves."""
        with suppress(OSError):
            if (checkpoint / TRAINER_STATE_NAME).exists() and not checkpoint.is_symlink():
                checkpoint.rename(_aside(checkpoint))
        with suppress(OSError):  # it can't be renamed, but at least it won't pass for complete
            (checkpoint / TRAINER_STATE_NAME).unlink()

    def settle(self, checkpoint: Path, *, is_written: bool = False) -> None:
        """After a save, leaves the new checkpoint if it is complete, and else the one before it."""
        aside = _aside(checkpoint)
        with suppress(OSError):  # `mend` tries again
            if not is_written and not self._read(checkpoint):
                _delete(checkpoint)
                aside.rename(checkpoint)
                return
            for entry in list(aside.iterdir()):  # such as files that the user's callbacks added
                if not (checkpoint / entry.name).exists():
                    entry.rename(checkpoint / entry.name)
            _delete(aside)

    def mend(self) -> None:
        """Settles a replacement that a kill has interrupted."""
        for aside in list(self.path.glob(f"{_ASIDE}{PREFIX_CHECKPOINT_DIR}-*")):
            self.settle(aside.with_name(aside.name.removeprefix(_ASIDE)))

    def rotate(self, limit: int, claim: Claim, spare: Set[str], good: Path | None) -> None:
        """The incomplete go first, then other runs' checkpoints, then this run's oldest.

        Others go in place of those to `spare`, but not of the `good` one, which may be one extra.
        """
        found, incomplete = self.scan()
        own = [Path(each.path) for each in of_run(found, claim)]
        others = [Path(each.path) for each in sorted(found, key=lambda each: each.order)]
        paths = [*incomplete, *(path for path in others if path not in own), *own]
        excess = max(0, len(paths) - limit)
        for path in [path for path in paths if path.name not in spare][:excess]:
            if path != good:
                _delete(path)

    def _read(self, checkpoint: Path) -> Found | None:
        try:
            state = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())  # it is written last
            origin = Origin.model_validate(state.get("stateful_callbacks", {}).get(STATE_KEY, {}))
            found = Found(str(checkpoint), int(state["global_step"]), origin)
            is_complete = _has_whole_tensors(checkpoint) and self._has_the_rest(checkpoint, origin)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return found if is_complete else None

    def _has_the_rest(self, checkpoint: Path, origin: Origin) -> bool:
        """Other ranks may still have been writing, and a copy may have ended anywhere."""
        if self._args.save_only_model:
            return True
        names = [path.name for path in checkpoint.iterdir()]
        random_states = sum(name.startswith("rng_state") for name in names)
        ranks = max(origin.world_size or 1, 1 if "rng_state.pth" in names else 2)
        if random_states < (1 if self._args.save_on_each_node else ranks):
            return False
        if any(name.startswith("global_step") for name in names):  # DeepSpeed's own layout
            return True
        return "scheduler.pt" in names and any("optimizer" in name for name in names)


def _has_whole_tensors(checkpoint: Path) -> bool:
    files = [p for p in checkpoint.rglob("*") if p.suffix in _TENSORS and p.is_file()]
    for index in checkpoint.glob("*model*.index.json"):  # a shard that is missing raises below
        files += {
            checkpoint / name for name in json.loads(index.read_bytes())["weight_map"].values()
        }
    has_weights = any(not path.name.startswith(_BESIDE_WEIGHTS) for path in files)
    of_trainer = (p for p in files if "model" in p.name or p.name.startswith(_BESIDE_WEIGHTS))
    return has_weights and not any(map(is_cut_short, of_trainer))


def _aside(checkpoint: Path) -> Path:
    return checkpoint.with_name(_ASIDE + checkpoint.name)


def _delete(checkpoint: Path) -> None:
    if not checkpoint.is_symlink():  # else the user has moved it elsewhere, and left a link
        with suppress(OSError):  # first, so that what a kill leaves can't pass for complete
            (checkpoint / TRAINER_STATE_NAME).unlink()
        shutil.rmtree(checkpoint, ignore_errors=True)
