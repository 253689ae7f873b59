"""Random edits of a valid input, for seeded fuzz tests of parsers."""

_TOKENS = [*(bytes([byte]) for byte in b",;\t\n\r\"':-.[]{}&*!#%0 \0\xff"), b"1e999", b"nan", b"9" * 400, b"\xc2\xa0"]


def mutate_bytes(content, generator):
    """Insert, replace, delete or duplicate up to three short ranges. `generator` is a `random.Random`."""
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(content) + 1)
        end = start + generator.choice([0, 1, 2, 8])
        replacement = generator.choice([b"", content[start:end] * 2, generator.choice(_TOKENS)])
        content = content[:start] + replacement + content[end:]
    return content
