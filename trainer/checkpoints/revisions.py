"""What a change in how loaders are read means for a file that was saved before it."""

from typing import Any

from restrike.data.sources.stateful import StatefulSource


def was_read_otherwise(feed: dict[str, Any], *, has_length: bool) -> bool:
    """Whether the saved run would have drawn its random numbers in another order than we now do."""
    if "revision" in feed:
        return False
    sources = feed["sources"]
    loaded_ahead = not has_length and any(source["state"].get("has_workers") is False for source in sources)
    # Opening such a loader a second time used to take back what the others had drawn.
    reopened = len(sources) > 1 and any(source["kind"] == StatefulSource.kind for source in sources)
    return loaded_ahead or reopened
