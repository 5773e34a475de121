def supported_isas() -> list[str]: ...
def attend(
    q: object,
    k: object,
    v: object,
    out: object,
    *,
    causal: bool,
    scale: float,
    window: int,
    threads: int,
    isa: str,
) -> None: ...
