from torch.utils.data import DataLoader


class Timed(DataLoader):
    """A DataLoader to look at, whose batches take time on a fake clock and start no process."""

    def __init__(self, clock, waits, **options):
        super().__init__(range(len(waits)), **options)
        self.clock, self.waits = clock, waits

    def __iter__(self):
        for seconds in self.waits:
            self.clock.advance(seconds)
            yield seconds


def feed(rec, clock, waits, seconds=1.0, each=lambda: None, **options):
    """One pass, with a step of `seconds` after each wait."""
    for _ in rec.batches(Timed(clock, waits, **options)):
        clock.advance(seconds)
        each()
        rec.step()


def findings(rec):
    return {finding.kind: finding for finding in rec.status().findings}


def told(rec):
    return [e.text for e in rec.status().events if e.kind in ("finding", "recovery")]
