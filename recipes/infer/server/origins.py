"""Keep web pages from putting the server to work.

A browser lets any page send a simple POST to any address, this machine's too. It only hides the answer. But
it names the page's site in the Origin header, which other clients leave out.
"""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit


def check_origin(text: str) -> str:
    """A value of --allow-origin, as a browser would write it."""
    origin = text.lower().removesuffix("/")
    parts = urlsplit(origin)
    if origin not in ("*", "null") and (not parts.netloc or origin != f"{parts.scheme}://{parts.netloc}"):
        raise ValueError(f"--allow-origin must be * or a site such as https://example.org, but is {text!r}.")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(parts.scheme, ""))


def is_allowed(origin: str, allowed: Collection[str], own_address: str) -> bool:
    """Whether the user has allowed this site, or it is on this machine. A name is never looked up."""
    if "*" in allowed or origin in allowed:
        return True
    try:
        host = urlsplit(origin).hostname or ""
        return (
            f".{host}".endswith(".localhost") or host == own_address or ipaddress.ip_address(host).is_loopback
        )
    except ValueError:
        return False
