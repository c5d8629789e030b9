"""The ways in which a run can end without a result."""


class UncheckableError(Exception):
    """Nothing is known about the subject: a runtime or a kernel is missing, say."""


class SubjectError(Exception):
    """The subject itself fails on these inputs."""


class RefusedError(Exception):
    """The reference does not take these inputs, or they are outside the declared ranges."""


def in_brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
