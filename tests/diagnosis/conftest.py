from tests.loop.conftest import recorder, train, warnings

__all__ = ["recorder", "train", "warnings"]
