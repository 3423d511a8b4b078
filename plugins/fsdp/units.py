"""Chooses the units: the submodules whose parameters are gathered together, for as long as they run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from torch import nn

from restrike.compat.lightning import MisconfigurationException

Policy = type[nn.Module] | Collection[type[nn.Module]] | Callable[[nn.Module], bool]

_LARGE = 2**20  # elements, from which on a single layer is worth collectives of its own


def check_policy(name: str, policy: object) -> None:
    classes = [policy] if isinstance(policy, type) or not isinstance(policy, Collection) else policy
    is_function = callable(policy) and not isinstance(policy, type | nn.Module)
    if not is_function and not all(isinstance(one, type) and issubclass(one, nn.Module) for one in classes):
        raise TypeError(
            f"FSDPPlugin got {name}={policy!r}. Pass a class of modules, a set of such classes, or a function that "
            "takes a module and returns a bool."
        )


def matching(module: nn.Module, policy: Policy, name: str) -> list[nn.Module]:
    """The submodules that the policy names, each before those that contain it."""
    if isinstance(policy, type | Collection):
        classes = tuple(policy) if isinstance(policy, Collection) else (policy,)
        if not (found := [one for one in submodules(module) if isinstance(one, classes)]) and classes:
            raise MisconfigurationException(
                f"{type(module).__name__} has no submodule of the classes {[one.__name__ for one in classes]} in "
                f"FSDPPlugin's `{name}`. Name the class of its blocks."
            )
        return found
    return [one for one in submodules(module) if policy(one)]


def blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists of layers. One that is most of the model is searched for smaller ones."""
    total = _size(module)

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_member = isinstance(parent, nn.ModuleList | nn.Sequential) and _has_forward(child)
            inner, size = list(search(child)), _size(child)
            is_block = is_member and size >= (1 if next(child.children(), None) is not None else _LARGE)
            yield from [child] if is_block and not (inner and 2 * size > total) else inner

    return list(dict.fromkeys(search(module)))


def self_contained(module: nn.Module, candidates: list[nn.Module]) -> list[nn.Module]:
    """Without those that are never called, or share a parameter with the outside. The enclosing unit gets theirs."""
    places: dict[int, list[str]] = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        places[id(parameter)].append(name)
    for name, layer in module.named_modules(remove_duplicate=False):
        places[id(layer)].append(f"{name}.")

    def keeps_to_itself(unit: nn.Module) -> bool:
        return all(name.startswith(tuple(places[id(unit)])) for one in unit.parameters() for name in places[id(one)])

    return [one for one in candidates if _size(one) and _has_forward(one) and keeps_to_itself(one)]


def submodules(module: nn.Module) -> list[nn.Module]:
    """Each comes before those that contain it."""
    return list(dict.fromkeys(one for child in module.children() for one in (*submodules(child), child)))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
