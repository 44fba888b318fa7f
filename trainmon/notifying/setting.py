def read_notify(value: object) -> tuple[str, ...]:
    raise NotImplementedError
