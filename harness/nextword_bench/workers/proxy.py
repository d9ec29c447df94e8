"""Proxies that have the static type of their target, so that mypy checks every call through them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast


class MethodCall(NamedTuple):
    """The name and the arguments of a call, without the object that receives it."""

    method_name: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]

    def apply_to(self, target: object) -> Any:
        """Call the method of `target`, and return its result."""
        return getattr(target, self.method_name)(*self.arguments, **self.keywords)


class MethodProxy:
    """An object that passes every call of a public method to `handle_call`. It has no data attributes."""

    def __init__(self, handle_call: Callable[[MethodCall], Any]) -> None:
        self._handle_call = handle_call

    def __getattr__(self, method_name: str) -> Callable[..., Any]:
        if method_name.startswith("_"):  # pickle and debuggers probe for special methods
            raise AttributeError(method_name)
        return lambda *arguments, **keywords: self._handle_call(MethodCall(method_name, arguments, keywords))


def wrap_calls[T](target: T, create_context: Callable[[], AbstractContextManager[object]]) -> T:
    """Return a proxy that runs each method of `target` inside a new context from `create_context`."""

    def call_in_context(call: MethodCall) -> Any:
        with create_context():
            return call.apply_to(target)

    return cast(T, MethodProxy(call_in_context))
