"""The loops that wrote the stored data, and that resume from it. They use only public names."""

import trainmon

EPOCHS, BATCHES = 3, 5
# The step at which each stored state was saved, and the settings of the loop that saved it.
STATES = {
    "mid-epoch": {"step": 7, "save_every": "7 steps"},
    "last-step-of-epoch": {"step": 10, "save_every": "10 steps"},
    "end-of-epoch": {"step": 10, "save_every": "1 epoch"},
    "finished": {"step": 15, "save_every": "off"},
    "accumulating": {"step": 4, "save_every": "4 steps", "accumulation": 2},
    "leftover-step": {"step": 6, "save_every": "6 steps", "accumulation": 2},
}


class Loop:
    """A plain loop on a fake clock. In place of weights, it keeps a list of all that it did."""

    def __init__(self, name="loop", save=None, epochs=EPOCHS, accumulation=1, **settings):
        self.work, self.now, self.accumulation = [], 0.0, accumulation
        self.recorder = trainmon.Recorder(
            name,
            total_epochs=epochs,
            save=save and (lambda step: save(self, step)),
            evaluate=self.evaluate,
            eval_every=["4 steps", "1 epoch"],
            clock=lambda: self.now,
            **{"serve": False, "grace_period": "1d", **settings},
        )

    def evaluate(self, step):
        self.work.append(f"evaluation at step {step}")
        self.now += 3
        return {"score": step}

    def step(self, batches):
        self.work.append(f"step on {batches}")
        self.now += 1
        self.recorder.step(samples=2 * len(batches), tokens=16 * len(batches), loss=0.5)

    def train(self, after_step=lambda: None):
        with self.recorder as rec:
            for epoch in rec.epochs():
                batches = []
                for batch in rec.batches(range(epoch * BATCHES, (epoch + 1) * BATCHES)):
                    batches.append(batch)
                    if len(batches) == self.accumulation:
                        self.step(batches)
                        batches = []
                        after_step()
                if batches:
                    self.step(batches)
                self.work.append(f"end of epoch {epoch}")
        return rec.status()

    def state_dict(self):
        return {"work": list(self.work), "recorder": self.recorder.state_dict()}

    def load_state_dict(self, state):
        self.work = list(state["work"])
        self.recorder.load_state_dict(state["recorder"])
