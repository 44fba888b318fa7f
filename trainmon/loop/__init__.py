"""The parts behind `Recorder`: they apply the decisions of `core` to a live loop."""
