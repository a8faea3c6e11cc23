"""The PyTorch names on the operators' pages are those that PyTorch has."""

import pkgutil

import pytest
import torch

from website.search import NICKNAMES, pytorch_names
from zoo.core.registry import operators

OPERATORS = [op for op in operators() if op.is_built_in]


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_every_name_exists_and_none_is_left_out(op):
    names = pytorch_names(op)
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
    assert (f"torch.nn.functional.{op.name}" in names) == hasattr(torch.nn.functional, op.name)
    modules = [f"torch.nn.{name}" for name in dir(torch.nn) if name[0].isupper()]
    assert {name for name in modules if name.lower() == f"torch.nn.{op.name.replace('_', '')}"} <= set(names)


def test_every_nickname_belongs_to_an_operator():
    assert set(NICKNAMES) <= {op.name for op in OPERATORS}
