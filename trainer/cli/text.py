"""Text for a terminal."""

from restrike.testing import report


def printable(text: object, most: int | None = None) -> str:
    """One line in which each control character is spelled out, so that no file can control the terminal."""
    line = str(text)
    if most is not None and len(line) > most:
        line = f"{line[: most // 2]}...{line[-(most // 2) :]}"
    return report.printable(line).replace("\n", r"\n")


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
