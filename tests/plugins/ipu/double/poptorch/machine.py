from dataclasses import dataclass, field


class Error(Exception):
    pass


@dataclass
class State:
    ipus: int = 4
    attached: object = None  # there is room for one model at a time
    compiled: list = field(default_factory=list)
    downloads: int = 0  # of the weights


state = State()
