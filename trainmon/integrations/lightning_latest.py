"""Chooses the checkpoint that a fit resumes from, before Lightning has set anything up."""

import posixpath
from typing import Any, NamedTuple

from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.lightning_folder import folder_of, names_in, scan
from trainmon.integrations.ownership import Claim, explain, of_run, read_claim


class Choice(NamedTuple):
    path: str | None
    dirpath: str | None  # ModelCheckpoint's, as the choice has left it
    trainer_id: int  # not the trainer, which the callback must not keep alive


def choose(trainer: Any, name: str) -> Choice:
    """`name` is the run's. It tells apart the scripts that share a logger's folder."""
    folders, others = _folders(trainer, name)
    claim, chosen = next((claim for claim in folders.values() if claim), None), None
    incomplete: list[str] = []
    for folder, its_claim in folders.items():
        found, cut = scan(trainer, folder, strict=True)
        others, incomplete = [each.path for each in of_run(found, None)] + others, incomplete + cut
        is_same_run = claim and its_claim and its_claim.run_id == claim.run_id
        if own := of_run(found, its_claim if is_same_run else claim):
            chosen = own[-1].path
            _go_on_saving_in(folder, trainer)
            break
    if incomplete and not chosen and not _writes_with_torch(trainer):
        raise RuntimeError(
            f"latest() can't tell whether {incomplete[-1]} is complete, as torch.save did not "
            "write it. Give ckpt_path the checkpoint's path"
        )
    if trainer.is_global_zero:
        explain(chosen, others, incomplete)
    return Choice(chosen, _dirpath(trainer), id(trainer))


def follow(choice: Choice, attachment: Attachment[Any], trainer: Any) -> None:
    """Ranks choose before they have a process group, and may each see the folder differently."""

    def resume_as_rank_0(plain: Method, path: Any = None, *args: Any, **kwargs: Any) -> None:
        is_chosen, first = attachment.session.share([path == choice.path, choice.path])
        plain(first if is_chosen else path, *args, **kwargs)

    if id(trainer) != choice.trainer_id:
        return
    if choice.dirpath:  # the module may have brought a ModelCheckpoint of its own since
        _go_on_saving_in(choice.dirpath, trainer)
    if _dirpath(trainer) != choice.dirpath:
        raise RuntimeError(
            "latest() looked in another folder than the one that this fit saves to. Give the "
            "ModelCheckpoint to the Trainer, in place of returning it from configure_callbacks()"
        )
    connector = attachment.need(trainer, "_checkpoint_connector")
    attachment.wrap(connector, "resume_start", resume_as_rank_0)


def _folders(trainer: Any, name: str) -> tuple[dict[str, Claim | None], list[str]]:
    """Where the run may be, the likeliest first, and where only other runs of its name can be."""
    if not (trainer.loggers and _dirpath(trainer) is None):
        return {(folder := folder_of(trainer)): read_claim(folder)}, []
    first = trainer.loggers[0]
    root = posixpath.join(first.save_dir or trainer.default_root_dir, str(first.name))
    versions = sorted(names_in(root), key=lambda version: (len(version), version), reverse=True)
    claims = {f: read_claim(f) for f in (posixpath.join(root, v, "checkpoints") for v in versions)}
    named = {folder: claim for folder, claim in claims.items() if claim and claim.run_name == name}
    newest_first = sorted(named, key=lambda folder: -named[folder].timestamp_seconds)
    # Asking a logger that numbers its versions would fix the number.
    version = first._version if hasattr(first, "_version") else first.version
    if version is None:
        unclaimed = {folder: None for folder, claim in claims.items() if not claim}
        return {**{folder: named[folder] for folder in newest_first}, **unclaimed}, []
    version = version if isinstance(version, str) else f"version_{version}"
    folder = posixpath.join(root, version, "checkpoints")
    return {folder: read_claim(folder)}, [other for other in newest_first if other != folder][:1]


def _go_on_saving_in(folder: str, trainer: Any) -> None:
    """In a new version's folder, ModelCheckpoint would forget its best files and rotate none."""
    if trainer.loggers and _dirpath(trainer) is None:
        for saver in trainer.checkpoint_callbacks:
            if getattr(saver, "dirpath", "") is None:
                saver.dirpath = folder


def _dirpath(trainer: Any) -> str | None:
    """None where Lightning is yet to choose."""
    return getattr(trainer.checkpoint_callback, "dirpath", "")


def _writes_with_torch(trainer: Any) -> bool:
    io = trainer.strategy.checkpoint_io
    writer = getattr(io, "checkpoint_io", io)
    is_torch = any(kind.__name__ == "TorchCheckpointIO" for kind in type(writer).__mro__)
    return is_torch and "DeepSpeed" not in type(trainer.strategy).__name__
