"""What a loop has shown of itself, in this process or an earlier one."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass


@dataclass
class Shape:
    """A new field needs only a default."""

    has_tail: bool = False  # its code after step() changes the state
    uses_steps: bool = False
    may_be_cut: bool = False  # an evaluation has drawn from batches()
    # As of the checkpoint:
    is_in_bare_epoch: bool = False  # the epoch has taken steps without batches()
    is_in_pass: bool = False
    has_stray_pass: bool = False  # a DataLoader is in mid-pass outside batches()

    def state_dict(self) -> dict[str, bool]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        vars(self).update(state)
