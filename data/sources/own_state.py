"""Which objects have a `state_dict` that we may call, and how the states of the streaming libraries behave."""

import copy
import inspect
import pickle
from typing import TypeGuard

from restrike.data.sources.parts import Stateful, has_state

# Libraries whose state is a position inside one pass. Once loaded, it also decides where later passes begin.
STREAM_LIBRARIES = ("datasets.iterable_dataset", "litdata.", "streaming.base.")


def has_callable_state(thing: object) -> TypeGuard[Stateful]:
    """Whether it has `load_state_dict`, and a `state_dict` that needs no arguments."""
    if not has_state(thing):
        return False
    try:
        inspect.signature(thing.state_dict).bind()
    except TypeError:
        return False
    except ValueError:  # an extension type may have no signature
        pass
    return True


def is_library_stream(thing: object) -> bool:
    """Whether it is a stream, a stage or a loader of Hugging Face `datasets`, litdata or Mosaic streaming."""
    return has_state(thing) and any(name.startswith(STREAM_LIBRARIES) for name in class_names(thing))


def has_restorable_state(thing: object) -> TypeGuard[Stateful]:
    """Whether `load_state_dict(state_dict())` may be expected to put it back as it was, and to do nothing else."""
    return has_callable_state(thing) and not is_library_stream(thing)


def copy_of_state(thing: Stateful) -> object:
    """None if its `state_dict` raises, or gives what no checkpoint can hold. Stock Lightning may never call it."""
    try:
        state = copy.deepcopy(thing.state_dict())
        pickle.dumps(state)
    except Exception:
        return None
    return state


def class_names(thing: object) -> list[str]:
    """Of its class and that class's bases, which tells a library's objects without importing the library."""
    return [f"{base.__module__}.{base.__qualname__}" for base in type(thing).__mro__]
