"""Errors whose message is meant for the user, and is shown without a traceback."""


class SpecrayError(Exception):
    """The base of every error that specray raises on purpose."""

    http_status = 500
    grpc_code = "INTERNAL"


class ConfigError(SpecrayError, ValueError):
    """A setting, file or model that cannot be served."""


class VocabularyError(ConfigError):
    """A draft model whose tokens are not the target's."""


class InvalidRequestError(SpecrayError, ValueError):
    """A request that cannot be answered as it stands."""

    http_status = 400
    grpc_code = "INVALID_ARGUMENT"


class UnknownModelError(InvalidRequestError):
    """A request for a model that this server does not serve."""

    http_status = 404
    grpc_code = "NOT_FOUND"


class UnavailableError(SpecrayError):
    """No engine could finish the request. Sending it again may work."""

    http_status = 503
    grpc_code = "UNAVAILABLE"
