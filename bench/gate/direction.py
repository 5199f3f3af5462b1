"""Which way a measured value gets better."""

import re

_TIME = r"(?:[nuµμm]?s|(?:nano|micro|milli)?sec(?:ond)?s?|min(?:ute)?s?|h|hrs?|hours?|days?)"
_SIZE = r"(?:bytes?|[kmgt]i?b|(?:kilo|mega|giga)bytes?)"
_RATE = re.compile(
    rf"(?:/|\b(?:per|an?|each)\b)\s*{_TIME}\b|\b{_TIME}\s*(?:\^|\*\*)?[-−⁻][1¹]"
    r"|\b(?:[kmg]?hz|[kmgt]?bps|fps|qps|rps|tps|iops|throughput|speed ?up)\b"
)
_COST = re.compile(rf"(?:{_TIME}|{_SIZE}|cycles|instructions)(?:\s*(?:/|\b(?:per|an?|each)\b).*)?")


def higher_is_better(unit: str | None, stated: bool | None) -> bool | None:
    """What the benchmark states, or else what its unit tells: a rate is better high, and a time or a size is
    better low. None if neither tells."""
    if stated is not None:
        return stated
    words = re.sub(r"[_\s-](?!1)", " ", (unit or "").strip().lower())
    if said := re.search(r"\b(higher|more|lower|less) is better", words):
        return said[1] in ("higher", "more")
    if re.match(rf"{_TIME}\s*(?:/|per\b)", words):  # Such as milliseconds of pause in each second.
        return False
    if _RATE.search(words) or "FLOPS" in (unit or ""):  # FLOPs are a count.
        return True
    return False if _COST.fullmatch(words) else None
