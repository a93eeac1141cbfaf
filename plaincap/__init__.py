"""Two image captioners in plain PyTorch: SGMT for pathology slides, PTSN for photos.

import plaincap

model = plaincap.load("runs/sgmt/model.pt")
result = model.caption("slide_dir/")
print(result.caption, result.status)

Installed, this package holds engine/, nets/, data/ and metrics/. In a clone they lie beside it, and this file makes
them importable by the same names. The API itself is in engine/api.py.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .engine.api import evaluate, load
    from .engine.infer.captioner import Captioner
    from .engine.infer.results import Result

__all__ = ["Captioner", "Result", "evaluate", "load"]
_MODULES = {"Captioner": "infer.captioner", "Result": "infer.results", "evaluate": "api", "load": "api"}

_HERE = Path(__file__).resolve().parent
_FOLDERS = ("nets", "data", "metrics", "engine")


def __getattr__(name: str) -> object:
    """The API is imported on first use, so that score.py and the metrics do not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".engine.{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def _is_ours(folder: str) -> bool:
    """Whether `import folder` finds this clone's folder, and not someone else's, such as a user's own data/."""
    try:
        spec = importlib.util.find_spec(folder)
    except ValueError:  # a module of that name that was made by hand
        return False
    if spec is None or spec.origin is None:
        return False
    return Path(spec.origin).resolve().parent == _HERE.parent / folder


class _SameModule(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `import plaincap.nets.swin` with the module `nets.swin`, or each would have its own classes."""

    def __init__(self) -> None:
        self.folders = [folder for folder in _FOLDERS if _is_ours(folder)]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, short_name = name.partition(".")
        if package != "plaincap" or short_name.partition(".")[0] not in self.folders:
            return None
        if importlib.util.find_spec(short_name) is None:
            return None
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix("plaincap."))


# Either way, the scripts are plaincap.caption and so on.
if (_HERE / "scripts").is_dir():
    __path__.append(str(_HERE / "scripts"))
else:
    __path__.append(str(_HERE.parent))
    sys.meta_path.insert(0, _SameModule())
