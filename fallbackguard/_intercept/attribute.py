"""The usual patch: one attribute of a class, replaced for a while."""

from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object  # Python 3.6 has none.

_ABSENT = object()


class Patch(Protocol):
    """A change to the process that can be made and undone any number of times."""

    def switch(self, on: bool) -> None: ...


class Attribute:
    """A patch of one attribute with `make(original)`, which must pass on unguarded calls."""

    def __init__(self, owner: object, name: str, make: Callable[[Any], object]) -> None:
        self._owner = owner
        self._name = name
        self._make = make
        self._original = self._patch = _ABSENT
        self._is_on = False

    def switch(self, on: bool) -> None:
        """Put the patch in or take it out. Somebody else's patch over ours is left alone."""
        if on and self._is_on:  # A second patch would strand whatever was put over the first.
            return
        self._is_on = False  # In case the change below raises.
        owner, name = self._owner, self._name
        now = vars(owner).get(name, _ABSENT)
        is_ours = now is self._patch and now is not _ABSENT
        if on and not is_ours:
            if now is not self._original or self._patch is _ABSENT:
                self._original, self._patch = now, self._make(getattr(owner, name, None))
            setattr(owner, name, self._patch)
        elif is_ours and not on:
            if self._original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, self._original)
        self._is_on = on
