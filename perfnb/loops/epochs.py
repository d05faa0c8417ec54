"""In a loop with no loader, follows the user's own `epoch` variable."""

from __future__ import annotations

from types import FrameType

from perfnb.probes import frames

_NAMES = ("epoch", "ep")


class EpochVariable:
    def __init__(self, frame: FrameType, name: str) -> None:
        self._frame, self._name = frame, name
        self._value, self.count = frames.locals_of(frame)[name], 1

    @classmethod
    def find(cls, innermost: FrameType) -> EpochVariable | None:
        """In the outermost function that uses one, since that lasts as long as the loop."""
        for frame in reversed(list(frames.outwards(innermost))):
            code = frame.f_code
            own = (
                code.co_names if code.co_name == "<module>" else code.co_varnames + code.co_cellvars
            )
            for name in _NAMES if frames.is_users(code) else ():
                if name in own and type(frames.locals_of(frame).get(name)) is int:
                    return cls(frame, name)
        return None

    def has_changed(self) -> bool:
        value = frames.locals_of(self._frame).get(self._name)
        if type(value) is not int or value == self._value:
            return False
        self._value, self.count = value, self.count + 1
        return True
