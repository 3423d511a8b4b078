"""Adapts every kind of loader to the one protocol that the loops use. It imports torch."""

from torch.utils.data import DataLoader

from restrike.data.errors import ResumeError, ResumeWarning
from restrike.data.sources.evaluation import EvaluationSource
from restrike.data.sources.grain import GrainSource, has_grain_state
from restrike.data.sources.map_loader import MapLoaderSource
from restrike.data.sources.own_state import has_callable_state
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.protocol import Shard, Source, is_registered, register_source, source_type
from restrike.data.sources.stateful import StatefulSource
from restrike.data.sources.stream import StreamSource
from restrike.data.sources.torch_compat import has_loaded_state, is_torchdata, iterates_as_torch_does

__all__ = [
    "EvaluationSource",
    "ResumeError",
    "ResumeWarning",
    "Shard",
    "Source",
    "register_source",
    "source_type",
    "training_source",
]


def training_source(loader: object, name: str, shard: Shard, saved_kind: str | None = None) -> Source[object]:
    """The source that the Trainer would use for a training loader: the most exact way to resume it.

    Use it to test a source of your own:

        source = training_source(DataLoader(range(8), batch_size=4), "the train loader", Shard())
        source.start(epoch=0, limit=None)
        assert next(source).tolist() == [0, 1, 2, 3]

    Args:
        loader: Any loader.
        name: What messages call it.
        shard: This rank's place among those that share it.
        saved_kind: The `kind` of the source in the run that is being resumed.
    """
    if is_registered(loader):
        return source_type(loader)(loader, name, shard)
    if saved_kind != StreamSource.kind and has_grain_state(loader):  # before 0.1.3, Grain was fast-forwarded
        return GrainSource(loader, name, shard)
    uses_own_state = has_callable_state(loader)
    if is_torchdata(loader) and is_map_style(loader) and not has_callable_state(loader.dataset):
        # Its own state would lose what its workers draw; it is used only if the user has loaded one.
        uses_own_state = (saved_kind == StatefulSource.kind) if saved_kind else has_loaded_state(loader)
    if uses_own_state:
        return StatefulSource(loader, name, shard)
    if iterates_as_torch_does(loader) and is_map_style(loader):
        return MapLoaderSource(loader, name, shard)
    if isinstance(loader, DataLoader) and loader.num_workers == 0 and has_callable_state(loader.dataset):
        return StatefulSource(loader, name, shard)
    return StreamSource(loader, name, shard)
