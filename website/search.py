"""What helps a search to find an operator."""

from zoo.core.registry import Operator


def findable(op: Operator, page: str) -> str:
    """The operator's page, with a rank above that of the pages that only mention it."""
    return f"---\nsearch: {{boost: 2}}\n---\n\n{page}"
