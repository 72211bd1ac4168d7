"""The exceptions that lambdapack raises. Numerical failures use NumPy's `LinAlgError`."""


class LambdapackError(Exception):
    """The base class of lambdapack's exceptions."""


class ProgramError(LambdapackError):
    """A program uses an unsupported construct, or is invalid at the given sizes."""


class SSAError(ProgramError):
    """A single-assignment page is written twice."""


class TilingError(LambdapackError, ValueError):
    """The input shapes or `tile=` cannot satisfy a program's assertions."""


class LimitError(LambdapackError, ValueError):
    """An input exceeds a documented limit."""


class RecipeError(LambdapackError, ValueError):
    """A recipe is malformed, or one of its steps does not apply."""


class FormatError(LambdapackError, ValueError):
    """A file is corrupt or ambiguous, or holds no matrix."""


class StoreError(LambdapackError, OSError):
    """A store or checkpoint cannot be reached, written or used for this job."""


class MemoryLimitError(LambdapackError, MemoryError):
    """A job cannot fit within the memory limit."""


class ClusterError(LambdapackError, ConnectionError):
    """The cluster is unreachable or cannot run the job."""


class DeviceError(LambdapackError, RuntimeError):
    """The requested device is missing or out of memory."""
