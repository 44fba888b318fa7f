"""A folder of checkpoints, each of which is there whole or not at all."""

from trainmon.runtime.checkpoints.folder import Folder, set_doubted_aside
from trainmon.runtime.checkpoints.goal import Goal
from trainmon.runtime.checkpoints.marker import Entry
from trainmon.runtime.checkpoints.public import Checkpoints, folder_of

__all__ = ["Checkpoints", "Entry", "Folder", "Goal", "folder_of", "set_doubted_aside"]
