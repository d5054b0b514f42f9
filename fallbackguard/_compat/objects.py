"""Finding every object of a class in the process."""

import functools
import gc
import itertools
import operator
from typing import Any, List


def instances_of(kind: type) -> List[Any]:
    """The instances of the class and its subclasses. No code of theirs is run.

    While a list of all objects lives, another thread that is building a tuple gets a SystemError.
    So the list is made, sifted and dropped in one call of C, which lets no other thread in.
    """
    everything: List[Any] = []
    found: List[Any] = []
    # These iterators do nothing until a step reads them.
    listing = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    verdicts = map(functools.partial(type.__subclasscheck__, kind), map(type, everything))
    steps = [
        functools.partial(everything.extend, listing),
        functools.partial(found.extend, itertools.compress(everything, verdicts)),
        everything.clear,
    ]
    list(map(operator.methodcaller("__call__"), steps))
    return found
