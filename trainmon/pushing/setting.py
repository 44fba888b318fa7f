def read_push(value: object) -> str | None:
    raise NotImplementedError
