"""Looks into files of tensors without loading a tensor, and without running any code of theirs."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any


class _Inert:
    """Takes the place of every class and function that a pickle names, and of what they make."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object, **kwargs: object) -> "_Inert":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _OutlineReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, storage: object) -> None:
        return None


def read_outline(file: IO[bytes]) -> dict[str, Any] | None:
    """The plain data of a dict that `torch.save` wrote. None if the file is cut short or foreign.

    `weights_only=True` would not do: it refuses a whole file over one hyperparameter's class.
    """
    try:
        with zipfile.ZipFile(file) as archive:  # its table of contents is the last thing written
            [entry] = (e for e in archive.infolist() if e.filename.partition("/")[2] == "data.pkl")
            entry.CRC = entry.CRC or None  # type: ignore[assignment]  # torch may leave it out
            with archive.open(entry) as pickled:
                outline = _OutlineReader(pickled).load()
    except OSError:  # a disk's fault says nothing of the file
        raise
    except Exception:
        return None
    return outline if isinstance(outline, dict) else None


def is_cut_short(path: Path) -> bool:
    """For a file that `torch.save` or safetensors wrote."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if path.suffix != ".safetensors":
            return b"PK".startswith(start[:2]) and not zipfile.is_zipfile(file)
        header_bytes = int.from_bytes(start, "little")
        if 8 + header_bytes > size:
            return True
        try:
            header = json.loads(file.read(header_bytes))
            ends = [entry["data_offsets"][1] for n, entry in header.items() if n != "__metadata__"]
            return bool(size < 8 + header_bytes + max(ends, default=0))
        except (ValueError, LookupError, TypeError, AttributeError):
            return True
