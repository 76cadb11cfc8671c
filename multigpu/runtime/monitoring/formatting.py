"""Describing a cluster, a factor or a result: the same facts as HTML and as plain text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

_NAMED_WORKERS = 4


class Facts(NamedTuple):
    title: str
    rows: dict[str, str]

    def text(self) -> str:
        return (
            f"<{self.title}: {'; '.join(f'{name} {value}' for name, value in self.rows.items())}>"
        )

    def html(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(value)}</td></tr>"
            for name, value in self.rows.items()
        )
        heading = f'<thead><tr><th colspan="2" {left}>{escape(self.title)}</th></tr></thead>'
        return (
            f'<table class="tex2jax_ignore mathjax_ignore">{heading}<tbody>{rows}</tbody></table>'
        )


class Described:
    """A base class whose text and HTML displays both come from `_facts`."""

    def _facts(self) -> Facts:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._facts().text()

    def _repr_html_(self) -> str:
        return self._facts().html()


def _scaled(amount: float, base: int, units: list[str]) -> str:
    while amount >= 999.5 and len(units) > 1:
        amount, units = amount / base, units[1:]
    return f"{amount:.3g} {units[0]}"


def in_bytes(count: float) -> str:
    return _scaled(count, 1024, ["B", *(f"{prefix}iB" for prefix in "KMGTP")])


def in_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    return (
        f"{seconds:.3g} s" if seconds < 99.5 else "{} min {} s".format(*divmod(round(seconds), 60))
    )


def per_second(amount: float, unit: str) -> str:
    return _scaled(round(amount), 1000, [f"{prefix}{unit}/s" for prefix in ("", *"kMGTP")])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def device_of(worker: Mapping[str, Any]) -> tuple[str, str]:
    return worker["host"], worker["device_id"]


def describe_devices(workers: Sequence[Mapping[str, Any]]) -> str:
    """Return a phrase such as "4 workers sharing 2 x NVIDIA H200"."""
    distinct = len(set(map(device_of, workers)))
    names = " and ".join(sorted({worker["device"] for worker in workers}))
    relation = "sharing" if distinct < len(workers) else "on"
    return f"{counted(len(workers), 'worker')} {relation} {distinct} x {names}"


def holdings(held: Mapping[str, int]) -> dict[str, str]:
    """Return a display's rows for placement and memory, from the bytes that each place holds."""
    if not (places := list(held)):
        return {"placement": "unknown"}
    listed = ", ".join(places) if len(places) <= _NAMED_WORKERS else counted(len(places), "worker")
    most = f", at most {in_bytes(max(held.values()))} in one place" if len(held) > 1 else ""
    return {"placement": listed, "memory": in_bytes(sum(held.values())) + most}


def timing(seconds: float, flops: float) -> dict[str, str]:
    rate = {"rate": per_second(flops / seconds, "FLOP")} if flops and seconds else {}
    return {"time": in_seconds(seconds), **rate}
