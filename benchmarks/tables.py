"""Printing results as the Markdown tables of docs/performance.md."""


def binary(nbytes: int) -> str:
    for shift, unit in [(30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if nbytes and nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in [header, ["--:"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)
