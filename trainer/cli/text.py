"""Text for a terminal."""

from restrike.testing import report


def printable(text: object, most: int | None = None) -> str:
    """One line in which each control character is spelled out, so that no file can control the terminal."""
    line = str(text)
    if most is not None and len(line) > most:
        line = f"{line[: most // 2]}...{line[-(most // 2) :]}"
    return report.printable(line).replace("\n", r"\n")
