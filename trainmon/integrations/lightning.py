"""The callback for Lightning, under either of its names: `lightning` and `pytorch_lightning`."""

import importlib
import importlib.util
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from trainmon.integrations import versions
from trainmon.integrations.attachment import Attachment
from trainmon.integrations.lightning_driver import FitDriver
from trainmon.integrations.lightning_latest import Choice, choose
from trainmon.loop.keywords import CallbackSettings
from trainmon.recorder import Recorder

__all__ = ["TrainmonCallback"]

_RESUME = "trainer.fit(model, loader, ckpt_path=monitor.latest(trainer))"
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError("Lightning is not installed: pip install 'trainmon[lightning]'")

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:  # each package accepts only its own kind
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


class TrainmonCallback(Callback):
    """All of trainmon for a Trainer: `callbacks=[TrainmonCallback(save_every="15m")]`.

    It takes the settings of `trainmon.Recorder`, except those that save or evaluate. Of the
    checkpoints that it writes for one run, across resumes, the latest `keep` stay: all, with None.
    """

    def __init__(
        self, name: str | None = None, *, keep: int | None = 3, **settings: Unpack[CallbackSettings]
    ) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep!r:.80}")
        self._keep = keep
        self._state_after_fit: dict[str, Any] = {}  # for a checkpoint that the script writes then
        # One of the two may be old and unused. Only `setup` can tell which the script uses.
        package, version = min(map(_release, _PACKAGES), key=lambda r: versions.is_too_old(*r))
        versions.require(package, version)
        framework = f"Lightning {version}"
        self._attachment = Attachment[FitDriver](framework, _RESUME, {"name": name, **settings})
        self._choice: Choice | None = None  # of `latest`, for the fit that follows it

    @property
    def recorder(self) -> Recorder:
        """Of the call of `fit()` that is under way, or was the last."""
        return self._attachment.recorder

    def latest(self, trainer: Any) -> str | None:
        """This run's newest complete checkpoint, or None. Every rank must call it.

        `trainer.fit(model, loader, ckpt_path=monitor.latest(trainer))`
        """
        self._choice = choose(trainer, self._attachment.name)
        return self._choice.path

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Loader workers may start as early as configure_optimizers, and must come after this."""
        if stage == "fit" and not trainer.fast_dev_run:
            for package in _PACKAGES:
                if isinstance(trainer, package.Trainer):
                    versions.require(*_release(package))
            attachment, choice, self._choice = self._attachment, self._choice, None
            attachment.attach(partial(FitDriver, attachment, trainer, self, self._keep, choice))

    def state_dict(self) -> dict[str, Any]:
        if driver := self._attachment.driver:
            return driver.state_dict()
        return self._state_after_fit

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if driver := self._attachment.driver:
            driver.stored = state_dict

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if driver := self._attachment.driver:
            driver.begin()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if driver := self._attachment.driver:
            driver.take_batch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if driver := self._attachment.driver:
            driver.count_batch(batch, outputs)

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self._attachment.driver:
            self._attachment.session.mark_evaluation_batch()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for name in ("log", "log_dict"):  # Lightning lends these, and they keep the model alive
            vars(self).pop(name, None)
        self._state_after_fit = self.state_dict()
        self._attachment.detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if driver := self._attachment.driver:
            self._state_after_fit = driver.abandon()
        self._attachment.detach(exception)


def _release(package: ModuleType) -> tuple[str, str]:
    """The name that pip knows it by, and its version."""
    return package.__name__.partition(".")[0].replace("_", "-"), package.__version__
