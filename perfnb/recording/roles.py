"""Lets perfnb's own code state its role, which is stored with each sampled frame.

The findings' rules look for roles and not for names, so code can be moved or renamed freely.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from perfnb.records.diagnosis import Role

__all__ = ["Role", "module_role", "role", "role_of"]
F = TypeVar("F", bound=Callable[..., Any])
_roles: dict[CodeType | str, Role] = {}


def role(given: Role) -> Callable[[F], F]:
    """Return a decorator that gives a function this role, and leaves it unchanged."""

    def register(function: F) -> F:
        _roles[function.__code__] = given
        return function

    return register


def module_role(name: str, given: Role) -> None:
    """Give a role to all code in a module or package. Pass `__name__`."""
    _roles[name] = given


def role_of(code: CodeType, module: str) -> str:
    """Return the role of the function, or else of its nearest module or package, or ""."""
    while module and module not in _roles:
        module = module.rpartition(".")[0]
    return str(_roles.get(code) or _roles.get(module) or "")
