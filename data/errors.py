"""A user's mistake, as opposed to a bug. Its message is one line that names the file, the cause and the remedy.

The scripts print that line for each of INPUT_ERRORS. Any other exception keeps its traceback.
"""

from .images import ImageError
from .tiling import SlideError
from .vocab import VocabError


class InputError(ValueError):
    """A file, a table or a flag that cannot be used as it is."""


class MissingFile(InputError, FileNotFoundError):
    """A path at which there is nothing to read."""


class MissingExtra(InputError, ImportError):
    """A file that needs an optional package. As an ImportError it can be told from a fault of that one file."""


# The files that can be copied alone import no sibling, so each has a class of its own.
INPUT_ERRORS = (InputError, ImageError, SlideError, VocabError, OSError)
