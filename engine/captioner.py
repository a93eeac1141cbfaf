"""A loaded model. What differs between slides and photos is in slides.py and photos.py."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image

from plaincap.data.holdings import Holding
from plaincap.data.memory import snapshot
from plaincap.data.sources import Source, renamed
from plaincap.nets.checkpoint import Checkpoint

from .console import Progress
from .devices import World
from .records import InMemory, Input, Options, Outcome, Result, Unfound

T = TypeVar("T")
EMPTY_PATH = "the path is empty; name a file or a folder"  # which Path would take for the working folder
Finder = Callable[[Sequence[Path]], list[Holding]]  # what each of some paths holds


class Captioner(ABC):
    """What `plaincap.load` returns. caption.py uses one too."""

    SUBJECT: str  # "slides" or "photos"
    OPTIONS: tuple[str, ...] = ("beam", "n_best", "batch", "progress")  # the fields of Options that apply

    def __init__(self, checkpoints: Sequence[Checkpoint], world: World) -> None:
        self.checkpoints = list(checkpoints)  # several form an ensemble
        self.checkpoint = checkpoints[0]
        self.world = world

    def __repr__(self) -> str:
        about = self.checkpoint.about
        return f"<captioner of {self.SUBJECT}, trained on {about['items']} from {about['data']}, on {self.world}>"

    def caption(self, item: Any, *, id: str | None = None, **options: Any) -> Result:
        """Caption one slide or photo: a path, a PIL image, or an array of pixels or features. A bad one raises.

        `options` are caption.py's flags, such as beam=3 or mpp=0.25. `id` names the result, and seeds a slide's draws.
        """
        chosen = self._checked(options)
        if isinstance(item, list | tuple):
            raise TypeError("caption takes one input; give a list to caption_all, or stack patches into one array")

        one: Input = self._only_source(item, chosen) if _is_path(item) else self._in_memory(item, 0)
        if id is not None:
            one = renamed(one, str(id)) if isinstance(one, Source) else one._replace(id=str(id))

        (result,) = self._results([one], chosen)
        if result.status == "error":
            raise ValueError(result.error)
        return result

    def caption_all(self, items: Any, **options: Any) -> Iterator[Result]:
        """Caption many inputs in batches. Results come in order, as they are made; a bad input's status is "error".

        A folder stands for all the slides or photos in it. With progress=True, stderr shows the time left.
        """
        chosen = self._checked(options)
        if isinstance(items, str | os.PathLike | Image.Image):
            items = [items]
        find = self.finder(chosen, lambda _: None)
        if isinstance(items, list | tuple):
            return self._results(self._gather(list(enumerate(items)), find), chosen)
        return self._results(self._stream(enumerate(items), find), chosen)

    def _gather(self, items: Sequence[tuple[int, Any]], find: Finder) -> list[Input]:
        """The slides, cases or photos that these paths and arrays stand for. Each comes with its place."""
        paths = {place: Path(item).expanduser() for place, item in items if _is_path(item) and item}
        holdings = dict(zip(paths, find(list(paths.values())), strict=True))

        inputs: list[Input] = []
        for place, item in items:
            if place in paths:
                inputs += inputs_in(holdings[place], paths[place])
            elif _is_path(item):
                inputs.append(Unfound("", EMPTY_PATH))
            else:
                inputs.append(self._in_memory(item, place))
        return inputs

    def _stream(self, items: Iterator[tuple[int, Any]], find: Finder) -> Iterator[Input]:
        """The same, taking an item only when it is needed. Each is copied at once, as a generator may reuse it."""
        copies = ((place, snapshot(item)) for place, item in items)
        for place, item in copies:
            if not (_is_path(item) and item):
                yield from self._gather([(place, item)], find)
                continue
            path = Path(item).expanduser()
            (holding,) = find([path])
            if holding.may_join_others:  # only the end shows that a case is whole
                yield from self._gather([(place, item), *copies], find)
            else:
                yield from inputs_in(holding, path)

    def unused(self, options: Options) -> list[str]:
        """The options that were given, and that this model has no use for."""
        return [name for name in options.changed() if name not in self.OPTIONS]

    @abstractmethod
    def finder(self, options: Options, notice: Callable[[str], None]) -> Finder:
        """`notice` hears what it leaves out."""

    @abstractmethod
    def name_of(self, file: str) -> str:
        """The id of an input that is this one file."""

    @abstractmethod
    def decoding(self, options: Options) -> dict[str, Any]:
        """The checkpoint's decoding settings, with the options in place of its own."""

    @abstractmethod
    def outcomes(
        self, inputs: Iterable[Input], options: Options, evidence: bool = False, geojson: bool = False
    ) -> Iterator[Outcome]:
        """One for each input, in order, with its part of the report and its regions if those are asked for."""

    def scale_of(self, source: Source, options: Options) -> float | None:
        """The microns per pixel that an input is taken to have, where that rests on the options and not on its file."""
        return None

    def given_of(self, options: Options) -> Callable[[Input], dict[str, str]]:
        """What is known of an input, in the columns that the model must be given. Conflicting values raise."""
        return lambda _: {}

    def _checked(self, keywords: dict[str, Any]) -> Options:
        options = Options.of(keywords)
        unused = self.unused(options)
        if unused:
            raise ValueError(f"this model has no use for {', '.join(unused)}; leave that out")
        self.decoding(options)  # it refuses options that conflict, now rather than at the first result
        self.given_of(options)
        return options

    def _only_source(self, path: str | os.PathLike, options: Options) -> Source:
        if not path:
            raise ValueError(EMPTY_PATH)
        (holding,) = self.finder(options, lambda _: None)([Path(path).expanduser()])
        sources = holding.or_raise()
        if len(sources) > 1:
            raise ValueError(f"{path} holds {len(sources)} {self.SUBJECT}; use caption_all")
        return sources[0]

    def _in_memory(self, item: Any, place: int) -> InMemory:
        # A picture that PIL opened goes by its file's name, as it would in caption.py. Others go by their place.
        file = getattr(item, "filename", None) if isinstance(item, Image.Image) else None
        name = self.name_of(os.path.basename(os.fsdecode(file))) if file else str(place)
        return InMemory(name, item)

    def _results(self, inputs: Iterable[Input], options: Options) -> Iterator[Result]:
        outcomes = self.outcomes(inputs, options)
        meter = Progress(self.SUBJECT, len(inputs) if isinstance(inputs, Sized) else 0)
        gpu = self.world.device if self.world.device.type == "cuda" else -1  # torch takes -1 for none
        for done in count(1):
            # The caller's code runs between results, so our GPU is the current one only while we work.
            with torch.cuda.device(gpu):
                outcome = next(outcomes, None)
            if outcome is None:
                return
            if options.progress:
                meter.update(done, "captioning")
            yield outcome.result


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def with_ids(read: Callable[[Iterator[Input]], Iterator[T]], inputs: Iterable[Input]) -> Iterator[tuple[str, T]]:
    """What `read` gives for each input, with its id. It may read ahead; itertools.tee would hold dozens of inputs."""
    ids: deque[str] = deque()

    def noting_ids() -> Iterator[Input]:
        for one in inputs:
            ids.append(one.id)
            yield one

    for reading in read(noting_ids()):
        yield ids.popleft(), reading


def inputs_in(holding: Holding, path: Path) -> list[Input]:
    """What a path holds, and after it what cannot be read there, which fails in its turn."""
    if holding.error:
        return [Unfound(path.name, str(holding.error))]
    return [*holding.sources, *(Unfound(name, why) for name, why in holding.lost.items())]
