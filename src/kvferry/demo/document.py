"""The demo's document, a made-up ferry company's handbook, and two questions about it."""

from itertools import cycle

QUESTIONS = ("Who founded the Northwater ferry line?", "What colour are the Northwater ferries?")

_OPENING = (
    "The Northwater ferry line was founded by Ingrid Halvorsen in 1911. "
    "All Northwater ferries are painted yellow, so that they can be seen in fog. "
    "This handbook lists the routes."
)
_HARBOURS = (
    "Alder Bay",
    "Brackenholm",
    "Cold Sound",
    "Dunmere",
    "Eider Point",
    "Foss",
    "Gullstone",
)
_CARGO = ("cars and bicycles", "timber", "the morning post", "sheep", "fresh fish")
_ADVICE = (
    "At low tide it uses the outer pier.",
    "It does not sail in a northerly gale.",
    "Hot soup is served on the lower deck.",
)


def handbook(routes: int = 100) -> str:
    lines = [_OPENING]
    details = zip(
        cycle(_HARBOURS), cycle(_HARBOURS[3:] + _HARBOURS[:3]), cycle(_CARGO), cycle(_ADVICE)
    )
    for number, (start, end, cargo, advice) in zip(range(1, routes + 1), details, strict=False):
        lines.append(
            f"Route {number} leaves {start} at {5 + number % 17}:{number * 5 % 60:02} and reaches "
            f"{end} after {20 + number * 7 % 70} minutes. It carries {cargo}. {advice}"
        )
    return "\n".join(lines)
