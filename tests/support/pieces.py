def pieces(rng, data):
    """`data`, cut at random places."""
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 100])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
