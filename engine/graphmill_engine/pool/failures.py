"""Errors as a future holds them: without the frames that would keep their request alive."""


def without_frames(error: BaseException) -> BaseException:
    """The same error, with no traceback on it or on its causes.

    A traceback holds frames, and those the model, the inputs and the future that holds the error. Only the collector
    frees such a cycle, and it counts objects rather than bytes.
    """
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        link.__traceback__ = None
        seen.add(id(link))
        pending += [cause for cause in (link.__cause__, link.__context__) if cause and id(cause) not in seen]
    return error
