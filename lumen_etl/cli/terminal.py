"""Makes text from the chain or from a plugin safe to print."""


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that a terminal does not act on them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
