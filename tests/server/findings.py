"""Findings for hand-made statuses."""

from trainmon.core.status import Checkpoint, Finding

STALL = Finding("stalled", 8, "There has been no progress.")
NAN_SINCE_310 = Finding("diverged", 310, "loss has not been finite since step 310.")
DIVERGED = {
    "step": 900,
    "total_steps": 900,
    "findings": (NAN_SINCE_310,),
    "last_checkpoint": Checkpoint(900, "/ckpt/900"),
    "last_good_checkpoint": Checkpoint(300, "/ckpt/300"),
}
