"""Text from a model's files, made safe for a terminal or a log."""


def printable(text: str) -> str:
    """One line, in which escapes and other control characters are spelt out."""
    line = " ".join(text.split())
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
