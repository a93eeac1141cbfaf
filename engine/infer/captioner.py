"""A loaded model, which caption.py and the Python API both use: it finds the inputs, and takes each to its result.

What each model does with an input is in voting.py, whole.py, whole_decoder.py and photos.py.
"""

import argparse
import os
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image

from plaincap.data.arrays import is_picture, memory_bag, memory_photo, snapshot
from plaincap.data.bags import Bag, Refused, open_bag
from plaincap.data.discovery.ids import slide_name
from plaincap.data.discovery.inputs import NO_CASES, SlideFinder, find_photos, reading_of, same_id
from plaincap.data.discovery.slides import Contents, Source, slides_of
from plaincap.data.discovery.walk import name_left_out
from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.data.features import Encoding
from plaincap.data.images import read_photo
from plaincap.data.tables.cells import quiet
from plaincap.data.tables.table import Given
from plaincap.data.vocab import END, Vocab
from plaincap.nets.checkpoint import Checkpoint, SlideModel, encoding_of, names_an_encoder
from plaincap.nets.encoders import NamedEncoder
from plaincap.nets.ptsn import PTSN
from plaincap.nets.sgmt import SGMT, PatchModel
from plaincap.nets.whole import SlideClassifier
from plaincap.nets.whole_decoder import WholeSGMT

from ..console import Progress, notice
from ..devices import World
from ..flags import COUNT, MPP, REAL, SEED, WHOLE, chosen_columns
from ..pages.evidence import photo_section, slide_evidence
from ..pages.html import Html
from .photos import PHOTOS_A_SEARCH, photo_result, read_photos
from .regions import Evidence, annotations_by_slide
from .results import Alternative, Result
from .uncertainty import Decoded, judge
from .voting import SLIDES_A_SEARCH, vote_on_slides
from .whole import Describer
from .whole_decoder import decode_slides

LAYOUTS = ("auto", "one", "many")
LIMITS = {
    "beam": COUNT,
    "n_best": COUNT,
    "batch": COUNT,
    "votes": COUNT,
    "infer_patches": COUNT,
    "pool": WHOLE,
    "seed": SEED,
    "mpp": MPP,
    "word_bonus": REAL,
}

DESCRIBED_PATHS = 10  # past this many, how each was read is not worth a line

T = TypeVar("T")
EMPTY_PATH = "the path is empty; name a file or a folder"  # which Path would take for the working folder


class Options(NamedTuple):
    """caption.py's flags, and the keywords of the Python API. None takes the model's own value."""

    beam: int | None = None
    batch: int | None = None  # inputs decoded together
    progress: bool = False  # show the time left on stderr

    # For slides
    votes: int | None = None
    infer_patches: int | None = None
    pool: int | None = None
    seed: int | None = None
    mpp: float | None = None  # of the input
    layout: str = "auto"
    cases: str | os.PathLike | None = None  # a table of ids that says which slides make a case, or "none"
    columns: Mapping[str, str] | None = None  # that table's own names, such as {"id": "Slide No"}
    given: Mapping[str, str] | None = None  # what is known of every slide, such as {"organ": "Kidney"}

    # For photos
    word_bonus: float | None = None
    graphs: bool = False

    n_best: int | None = None  # for both: how many captions to list

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """From a caller's keywords, held to the limits of the flags."""
        checked = dict(keywords)
        for name, value in keywords.items():
            if name not in cls._fields:
                raise TypeError(f"there is no option {name!r}; choose from {', '.join(cls._fields)}")
            if name in (*LIMITS, "columns") and value is not None:
                try:
                    checked[name] = chosen_columns(value) if name == "columns" else LIMITS[name](str(value))
                except argparse.ArgumentTypeError as error:
                    raise InputError(f"{name}: {error}") from None
        options = cls(**checked)
        if options.layout not in LAYOUTS:
            raise InputError(f"layout: {options.layout!r} is not one of {', '.join(LAYOUTS)}")
        if not isinstance(options.given or {}, Mapping):
            raise TypeError('given: write it as {"organ": "Kidney"}')
        return options._replace(given=options.given or None)


class InMemory(NamedTuple):
    """An input that a caller holds: a PIL image, or an array of pixels or features."""

    id: str
    value: Any


class Unfound(NamedTuple):
    """A path that holds nothing for the model. It takes its place among the inputs, and fails in its turn."""

    id: str
    why: str


Input = Source | InMemory | Unfound  # one slide or photo


def distinct(inputs: Iterable[Input]) -> list[Input]:
    """Each input once, for an output in which an id must mean one thing."""
    sources: dict[str, Source] = {}
    kept: list[Input] = []
    for one in inputs:
        if not isinstance(one, Source):
            kept.append(one)
        elif one.id not in sources:
            sources[one.id] = one
            kept.append(one)
        elif sources[one.id] != one:
            raise InputError(same_id(sources[one.id], one))
    return kept


class Outcome(NamedTuple):
    result: Result
    evidence: Html | None = None  # its part of caption.py's --report, if that was asked for
    geojson: dict[str, str] | None = None  # likewise for --geojson, by the name of each slide whose places are known


Finder = Callable[[Sequence[Path]], list[Contents]]  # what each of some paths holds


class Captioner(ABC):
    """What `plaincap.load` returns. caption.py uses one too."""

    SUBJECT: str  # "slides" or "photos"
    DECODING: dict[str, str]  # each of a checkpoint's decoding settings, with the option that replaces it

    def __init__(self, checkpoints: Sequence[Checkpoint], world: World, weights: str | None = None) -> None:
        self.checkpoints = list(checkpoints)  # several form an ensemble
        self.checkpoint = checkpoints[0]
        self.world = world
        self.weights = weights  # a local copy of its foundation encoder

    @property
    def fetches_an_encoder(self) -> bool:
        return names_an_encoder(self.checkpoint.model)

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

        one = self._only_input(item, chosen) if _is_path(item) else self._in_memory(item, 0)
        if id is not None:
            one = one._replace(id=str(id))

        (result,) = self._results([one], chosen)
        if result.status == "error":
            raise InputError(result.error)
        return result

    def caption_all(self, items: Any, **options: Any) -> Iterator[Result]:
        """Caption many inputs in batches. Results come in order, as they are made; a bad input's status is "error".

        A folder stands for all the slides or photos in it. With progress=True, stderr shows the time left.
        """
        chosen = self._checked(options)
        if isinstance(items, str | os.PathLike | Image.Image):
            items = [items]
        find = self._warning_finder(chosen)
        if isinstance(items, list | tuple):
            return self._results(self._gather(list(enumerate(items)), find), chosen)
        return self._results(self._stream(enumerate(items), find), chosen)

    def _warning_finder(self, options: Options) -> Finder:
        """An unfinished download or a packed slide gets no result, so the caller must hear of it another way."""
        finder = self.finder(options, quiet)

        def find(paths: Sequence[Path]) -> list[Contents]:
            found = finder(paths)
            name_left_out([one for contents in found for one in contents.left_out if one.stands_for], warnings.warn)
            return found

        return find

    def _gather(self, items: Sequence[tuple[int, Any]], find: Finder) -> list[Input]:
        """The slides, cases or photos that these paths and arrays stand for. Each comes with its place."""
        paths = {place: Path(item).expanduser() for place, item in items if _is_path(item) and item}
        found = dict(zip(paths, find(list(paths.values())), strict=True))

        inputs: list[Input] = []
        for place, item in items:
            if place in paths:
                inputs += inputs_in(found[place], paths[place])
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
            (contents,) = find([path])
            if contents.may_join_others:  # only the end shows that a case is whole
                yield from self._gather([(place, item), *copies], find)
            else:
                yield from inputs_in(contents, path)

    def unused(self, options: Options) -> list[str]:
        """The options that were given, and that this model has no use for."""
        usable = ["n_best", "batch", "progress", *self.own_options()]
        changed = [name for name, value in options._asdict().items() if value != Options._field_defaults[name]]
        return [name for name in changed if name not in usable and getattr(options, name) is not None]

    def decoding(self, options: Options) -> dict[str, Any]:
        """The checkpoint's decoding settings, with the options in place of its own."""
        given = {name: getattr(options, option) for name, option in self.DECODING.items()}
        return self.checkpoint.decoding | {name: value for name, value in given.items() if value is not None}

    @abstractmethod
    def own_options(self) -> list[str]:
        """Those that apply to this model and not to all."""

    @abstractmethod
    def finder(self, options: Options, notice: Callable[[str], None]) -> Finder:
        """`notice` hears what it leaves out."""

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
            raise InputError(f"this model has no use for {', '.join(unused)}; leave that out")
        self.decoding(options)  # it refuses options that conflict, now rather than at the first result
        self.given_of(options)
        return options

    def _only_input(self, path: str | os.PathLike, options: Options) -> Input:
        if not path:
            raise InputError(EMPTY_PATH)
        (contents,) = self._warning_finder(options)([Path(path).expanduser()])
        if contents.error:
            raise contents.error
        if len(contents.sources) > 1:
            raise InputError(f"{path} holds {len(contents.sources)} {self.SUBJECT}; use caption_all")

        # What cannot be read beside it gets no result here, and must not go unnoticed.
        first, *unread = inputs_in(contents, Path(path))
        for one in unread:
            warnings.warn(f"left out {contents.lost[one.id]}", stacklevel=3)
        return first

    def _in_memory(self, item: Any, place: int) -> InMemory:
        """A picture that PIL opened goes by its file's name, as it would in caption.py. Others go by their place."""
        if not isinstance(item, Image.Image) or not (file := getattr(item, "filename", None)):
            return InMemory(str(place), item)
        name = os.path.basename(os.fsdecode(file))
        return InMemory(slide_name(name) if self.SUBJECT == "slides" else name, item)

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


def inputs_in(contents: Contents, path: Path) -> list[Input]:
    """What a path holds, and after it what cannot be read there, which fails in its turn."""
    if contents.error:
        return [Unfound(path.name, str(contents.error))]
    return [*contents.sources, *(Unfound(name, why) for name, why in contents.lost.items())]


def inputs_at(paths: Sequence[Path], find: Finder, are_slides: bool) -> list[Input]:
    """For a script: what its paths hold. It says how slides were read."""
    paths = list(dict.fromkeys(paths))
    found = dict(zip(paths, find(paths), strict=True))
    read_as = {str(path): contents.sources for path, contents in found.items()}
    if len(paths) > DESCRIBED_PATHS:
        read_as = {f"{len(paths):,} paths": [source for sources in read_as.values() for source in sources]}
    for name, sources in read_as.items():
        if sources and are_slides:
            notice(f"read {name} as {reading_of(sources, name)}")
    return distinct(one for path, contents in found.items() for one in inputs_in(contents, path))


class _Described(NamedTuple):
    """A slide's result, with what its pictures are made from."""

    result: Result
    bag: Bag | None = None
    evidence: Sequence[Evidence] = ()
    votes: Sequence[Alternative] = ()  # each caption with its share


def attach_encoder(model: PatchModel, encoder: NamedEncoder, world: World, weights: str | None = None) -> None:
    """Let a model of features take pixels too, for inference."""
    model.backbone = encoder.load(weights).to(world.device)
    model.intake = encoder.intake().to(world.device)
    model.takes_pixels = True
    world.prepare_encoder(model.backbone)


class SlideCaptioner(Captioner):
    SUBJECT = "slides"
    DECODING = {"patches": "infer_patches"} | {name: name for name in ("votes", "pool", "beam", "seed", "n_best")}

    @property
    def model(self) -> SlideModel:
        assert isinstance(self.checkpoint.model, SlideModel)
        return self.checkpoint.model

    @property
    def encoding(self) -> Encoding:
        return Encoding(**encoding_of(vars(self.model.config), self.checkpoint.preprocessing))

    @property
    def fetches_an_encoder(self) -> bool:
        return bool(self.encoding.sha256)

    def finder(self, options: Options, notice: Callable[[str], None]) -> Finder:
        size = self.checkpoint.preprocessing["size"]
        cases = os.path.expanduser(options.cases) if options.cases else None
        return SlideFinder(options.layout, size, bool(self.model.config.features), cases, notice, options.columns).find

    def own_options(self) -> list[str]:
        names = ["seed", "mpp", "layout", "cases", "columns"]
        if isinstance(self.model, SGMT):
            names += ["beam", "infer_patches"]
        if self._votes:
            names += ["votes", "pool"]
        if self._given_columns:
            names.append("given")
        return names

    @property
    def _votes(self) -> bool:
        return not isinstance(self.model, WholeSGMT | SlideClassifier)

    @property
    def _given_columns(self) -> list[str]:
        return list(self.checkpoint.catalogue["given"]) if self.checkpoint.catalogue else []

    def given_of(self, options: Options) -> Callable[[Input], dict[str, str]]:
        if not self._given_columns:
            return super().given_of(options)
        table = Path(options.cases).expanduser() if options.cases and options.cases != NO_CASES else None
        given = Given(self._given_columns, options.given or {}, table, options.columns)
        return lambda one: given.of(one.id, [own.id for own in slides_of(one)] if isinstance(one, Source) else [one.id])

    def scale_of(self, source: Source, options: Options) -> float | None:
        if source.kind == "patches":
            return options.mpp or self.checkpoint.preprocessing["mpp"]
        return self._open(source, options).assumed_mpp()

    def outcomes(
        self, inputs: Iterable[Input], options: Options, evidence: bool = False, geojson: bool = False
    ) -> Iterator[Outcome]:
        checkpoint = replace(self.checkpoint, decoding=self.decoding(options))
        describe = self._classified if isinstance(self.model, SlideClassifier) else self._decoded
        for slide in describe(checkpoint, inputs, options):
            if slide.bag is None or slide.result.status == "error":
                yield Outcome(slide.result)
                continue
            try:
                section = slide_evidence(slide.result, slide.bag, slide.evidence, slide.votes) if evidence else None
                regions = annotations_by_slide(slide.evidence, slide.bag) if geojson else None
            except INPUT_ERRORS as error:  # the caption stands without its picture
                yield Outcome(replace(slide.result, warnings=[*slide.result.warnings, f"no evidence to show: {error}"]))
            else:
                yield Outcome(slide.result, section, regions)

    def _classified(self, checkpoint: Checkpoint, inputs: Iterable[Input], options: Options) -> Iterator[_Described]:
        describe = Describer(checkpoint, self.world)
        given_of = self.given_of(options)
        for one in inputs:
            try:
                if isinstance(one, Unfound):
                    raise InputError(one.why)
                bag = self._bag(one, options)
                result, evidence = describe(bag, given_of(one), options.progress)
            except INPUT_ERRORS as error:
                yield _Described(Result.failure(one.id, error))
            else:
                yield _Described(result, bag, evidence)

    def _decoded(self, checkpoint: Checkpoint, inputs: Iterable[Input], options: Options) -> Iterator[_Described]:
        # A CPU gains little from a batch, and without one each result comes as soon as it is made.
        batch = options.batch or (SLIDES_A_SEARCH if self.world.device.type == "cuda" else 1)

        def read(inputs: Iterator[Input]) -> Iterator[Decoded | Exception]:
            bags = (self._bag(one, options) for one in inputs)
            if self._votes:
                return vote_on_slides(checkpoint, bags, self.world, batch, attention=True)
            return decode_slides(checkpoint, bags, self.world, batch, options.progress)

        for name, slide in with_ids(read, inputs):
            if isinstance(slide, Exception):
                yield _Described(Result.failure(name, slide))
                continue
            votes = slide.alternatives if self._votes else []
            yield _Described(judge(checkpoint, slide), slide.bag, slide.evidence, votes)

    def _bag(self, one: Input, options: Options) -> Bag:
        """A model of features fetches their encoder when it first meets pixels, so that features need no download."""
        bag = self._open(one, options)
        encoding = self.encoding
        if bag.has_pixels and not isinstance(bag, Refused) and not self.model.takes_pixels:
            assert encoding.encoder and encoding.sha256 and encoding.config
            encoder = NamedEncoder(encoding.encoder, encoding.sha256, encoding.config)
            attach_encoder(self.model, encoder, self.world, self.weights)
        return bag

    def _open(self, one: Input, options: Options) -> Bag:
        size = self.checkpoint.preprocessing["size"]
        mpp = self.checkpoint.preprocessing["mpp"]
        features = self.model.config.features
        if isinstance(one, Unfound):
            return Refused(one.id, one.why)
        if not isinstance(one, InMemory):
            return open_bag(one, size, mpp, options.mpp, features, self.encoding)
        try:
            takes_both = self.fetches_an_encoder and is_picture(one.value)
            return memory_bag(one.value, one.id, size, mpp, options.mpp, 0 if takes_both else features)
        except INPUT_ERRORS as error:
            return Refused(one.id, str(error))


class PhotoCaptioner(Captioner):
    SUBJECT = "photos"
    DECODING = {name: name for name in ("beam", "word_bonus", "n_best")}

    def finder(self, options: Options, notice: Callable[[str], None]) -> Finder:
        return partial(find_photos, notice=notice)

    def own_options(self) -> list[str]:
        return ["beam", "word_bonus", "graphs"] if self.world.device.type == "cuda" else ["beam", "word_bonus"]

    def decoding(self, options: Options) -> dict[str, Any]:
        decoding = super().decoding(options)

        # The search must keep at least as many captions as are asked for.
        if options.n_best and options.n_best > decoding["beam"]:
            if options.beam:
                raise InputError(
                    f"--beam {options.beam} keeps too few captions for --n-best {options.n_best}; raise it"
                )
            decoding["beam"] = options.n_best
        return decoding

    def outcomes(
        self, inputs: Iterable[Input], options: Options, evidence: bool = False, geojson: bool = False
    ) -> Iterator[Outcome]:
        vocab = Vocab(**self.checkpoint.vocabulary)
        decoding = self.decoding(options)
        read = partial(
            read_photos,
            [checkpoint.model for checkpoint in self.checkpoints if isinstance(checkpoint.model, PTSN)],
            read=self._pixels,
            world=self.world,
            beam=decoding["beam"],
            word_bonus=decoding.get("word_bonus", 0.0),
            batch=options.batch or PHOTOS_A_SEARCH,
            attention=evidence,
            graphs=options.graphs,
        )
        for name, reading in with_ids(read, inputs):
            if isinstance(reading, Exception):
                yield Outcome(Result.failure(name, reading))
                continue
            result = photo_result(self.checkpoints, name, reading, options.n_best)
            if reading.attention is None or result.status == "error":
                yield Outcome(result)
                continue
            words = [vocab.decode([token]).rstrip(".").lower() for token in reading.tokens if token > END]
            yield Outcome(result, photo_section(result, reading.pixels, words, reading.attention))

    def _pixels(self, one: Input) -> list[np.ndarray]:
        """For each model. Those that frame a photo alike share one decoding of it."""
        if isinstance(one, Unfound):
            raise InputError(one.why)

        @cache
        def framed(size: int, crop: str) -> np.ndarray:
            if isinstance(one, InMemory):
                return memory_photo(one.value, size, crop, one.id)
            return read_photo(one.files[0], size, crop)

        return [framed(own.preprocessing["size"], own.preprocessing["crop"]) for own in self.checkpoints]
