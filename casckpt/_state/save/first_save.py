"""Refuses a value that could be stored, but that `resume` could not bring back into a freshly built state."""

from dataclasses import dataclass

from casckpt._state.adapter import Opened, Recipe, Unsupported
from casckpt._state.classes import KnownClasses, class_name, classes_within
from casckpt._state.collections import SCALARS

# The kinds of node that do not name their class. None is for subclasses of the built-in types.
_NAMELESS_KINDS = (None, "fields", "pytree", "path")


@dataclass(frozen=True)
class Surroundings:
    """What lies around a value in the state, which decides how it is stored and whether it can come back."""

    classes: KnownClasses | None = None
    """The classes that `resume` will know here, beyond records and enums."""
    owner: object = None
    """The stateful object whose state this is."""
    owner_kind: str | None = None
    """That object's kind. It is also set in an optimizer's state or a tensor subclass that no such object holds."""
    has_template: bool = True
    """False in what a fresh program starts empty: a deque, or the state of an optimizer or a loader."""
    allows_code: bool = False
    """Whether a function may stay the template's."""
    has_static_leaves: bool = False
    """Whether anything that is not data may stay the template's."""
    is_per_rank: bool = False
    packs_below: int = 0
    """Only containers with a longer path are packed, since `resume` has to see the keys of the others."""


class FirstSaveCheck:
    """The checks of a run's first save. `fresh_classes` are those in the state as the script builds it, if known."""

    def __init__(self, fresh_classes: set[type] | None) -> None:
        self._fresh_classes = fresh_classes
        self._records = KnownClasses()
        self._tried_closing: set[type] = set()
        self._classes_by_owner: dict[int, set[type]] = {}

    def require_template(self, value: object, around: Surroundings) -> None:
        """Refuses a value that cannot be made from nothing, if it lies in a place that starts empty."""
        if not around.has_template:
            raise Unsupported(
                f"a {type(value).__name__} would not come back from here, since a deque, an optimizer's state and a "
                "loader's start empty. Keep plain values here, or move it to where the script builds it before resume"
            )

    def check_opened(self, value: object, opened: Opened, around: Surroundings) -> None:
        """Refuses a container, record or helper object that could not be put together again."""
        kind, recipe = type(value), opened.recipe
        if recipe and recipe.needs_class:
            if not opened.update and self._has_appeared(kind, around):
                require_helper_class(kind, recipe, around)
        elif recipe:
            if not around.has_template and not (around.classes or self._records).find(class_name(kind), recipe):
                self.require_template(value, around)
        elif opened.kind in _NAMELESS_KINDS and not opened.is_wrapper and not _comes_back_alone(opened):
            self.require_template(value, around)
            # Only mappings and sequences are made in a way that is guessed.
            if opened.kind is None and kind not in self._tried_closing:
                self._tried_closing.add(kind)
                _try_closing(opened)

    def _has_appeared(self, kind: type, around: Surroundings) -> bool:
        """Whether an object has come to hold a helper of this class since the script built it."""
        if self._fresh_classes is None or kind in self._fresh_classes:
            return False
        if around.owner_kind != "object" or around.has_static_leaves:
            return False
        # A helper that `state_dict` makes on the spot is there in a new process too.
        if id(around.owner) not in self._classes_by_owner:
            self._classes_by_owner[id(around.owner)] = classes_within(around.owner)
        return kind in self._classes_by_owner[id(around.owner)]


def require_helper_class(kind: type, recipe: Recipe, around: Surroundings) -> None:
    """Refuses a helper object whose class `resume` would not accept from a checkpoint's word alone."""
    if around.classes and around.classes.find(class_name(kind), recipe):
        return
    owner = "the optimizer" if around.owner is None else type(around.owner).__name__
    raise Unsupported(
        f"a {kind.__name__} could not be made again on resume. Its class has to be at the top level of a module in "
        f"the package of {owner}, without methods such as __del__ or __setstate__. Or save its plain values"
    )


def _comes_back_alone(opened: Opened) -> bool:
    """Whether the value is made again without a template, or is equal to its plain value."""
    return isinstance(opened.meta, str) if opened.kind else type(opened.inner) in SCALARS


def _try_closing(opened: Opened) -> None:
    try:
        opened.close(opened.inner)
    except Unsupported as reason:
        raise Unsupported(f"it could not be resumed, as {reason}. Save a dict or a list instead") from None
