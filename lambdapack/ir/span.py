"""The location of a node in the user's source."""

from dataclasses import dataclass

from lambdapack.errors import ProgramError


@dataclass(frozen=True)
class Span:
    file: str
    line: int
    source: str  # the whole line
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.stop]

    def __str__(self) -> str:
        indent = len(self.source) - len(self.source.lstrip())
        carets = " " * (self.start - indent) + "^" * max(1, self.stop - self.start)
        return f'  File "{self.file}", line {self.line}\n    {self.source.strip()}\n    {carets}'

    def make_error(self, message: str) -> ProgramError:
        return ProgramError(f"{message}\n{self}")
