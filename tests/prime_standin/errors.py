class Refusal(Exception):
    """An HTTP error, with its JSON body."""

    def __init__(self, status, detail, **fields):
        self.status, self.body = status, {"detail": detail, **fields}


class RpcError(Exception):
    """An error in the Connect protocol's terms."""

    def __init__(self, code, message):
        self.body = {"code": code, "message": message}


class Gone(Exception):
    """The sandbox has ended. Each family of routes says so in its own way."""


def require(condition, param, details):
    if not condition:
        raise Refusal(422, f"{param} {details}", errors=[{"param": param, "details": details}])
