"""What a simulated sandbox says to the commands that are not the SDK's own."""


def answer(sandbox, command, env):
    """Returns stdout, stderr and the exit code."""
    return b"", b"", 0
