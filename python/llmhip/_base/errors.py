"""The one kind of failure that is shown as a message rather than a traceback."""


class UserError(Exception):
    """Names the thing, the cause and the way out. `status` is 1, or 3 for an unusable device."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
