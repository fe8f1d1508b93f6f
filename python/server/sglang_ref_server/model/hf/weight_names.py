"""The names that a transformers model's weights have on disk, and where each lies in memory.

transformers renames, fuses and splits tensors as it loads them, and undoes that as it saves. Saving
tensors that have no values shows what it does, for any family.
"""

import copy
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import conversion_mapping, core_model_loading

_log = logging.getLogger(__name__)
_loading: Any = core_model_loading

Shape = tuple[int, ...]
_Save = Callable[[dict[str, Tensor]], dict[str, Tensor]]


@dataclass(frozen=True, slots=True)
class Place:
    """Where a tensor's values lie in the parameters that `owners` names.

    Most are a strided view of one parameter, as an expert is of its layer's. The rest have `index`,
    which finds each value in the owners laid end to end. Places of one `cut` never overlap.
    """

    owners: tuple[str, ...]
    shape: Shape
    cut: int = 0  # Zero is a whole parameter, as it lies in memory.
    stride: Shape = ()
    offset: int = 0
    index: Callable[[], Tensor] | None = field(default=None, repr=False)

    def view(self, owner: Tensor) -> Tensor:
        return owner.as_strided(self.shape, self.stride, self.offset) if self.cut else owner

    def read(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if self.index is None:
            return self.view(tensors[self.owners[0]])
        return torch.cat([tensors[name].ravel() for name in self.owners]).cpu()[self.index()]

    def write(self, tensors: Mapping[str, Tensor], values: Tensor) -> None:
        owners = [tensors[name] for name in self.owners]
        if self.index is None:
            self.view(owners[0]).copy_(values)
            return
        joined = torch.cat([owner.ravel() for owner in owners])
        joined[self.index()] = values.to(joined.dtype)
        for owner, part in zip(
            owners, joined.split_with_sizes([o.numel() for o in owners]), strict=True
        ):
            owner.copy_(part.view_as(owner))


def places_on_disk(
    model: Any, in_memory: Mapping[str, Place], checkpoint: Mapping[str, Shape]
) -> dict[str, Place]:
    """List the other names and shapes under which transformers would load these parameters.

    `checkpoint` has the names in the model's own files, which may be older than any it now writes.
    """
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, _loading.WeightRenaming)]
    # A converted tensor hides a parameter of the same name only if their shapes tell them apart.
    converted: dict[str, Place] = {}
    for cut, converter in enumerate(transforms, 1):
        if isinstance(converter, _loading.WeightConverter):
            for name, place in _converted(model, converter, cut, in_memory):
                if name not in in_memory or in_memory[name].shape != place.shape:
                    converted.setdefault(name, place)
    known = {**in_memory, **converted}

    prefix = model.base_model_prefix
    current = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    reverse = [e.reverse_transform() for e in current if isinstance(e, _loading.WeightRenaming)]
    saved = [_loading.rename_source_key(name, reverse[::-1], [])[0] for name in known]
    places = dict(converted)
    for name in dict.fromkeys((*sorted(checkpoint), *saved)):
        loaded = _loading.rename_source_key(name, renamings, [], prefix, known)[0]
        if name not in known and loaded in known:
            places[name] = known[loaded]
            if loaded in in_memory and checkpoint.get(name) == in_memory[loaded].shape:
                places[name] = in_memory[loaded]
    # The checkpoint of a model without its head lacks the prefix, and either kind loads as both.
    for name, place in {**in_memory, **places}.items():
        other = f"{prefix}.{name}" if model.base_model is model else name.removeprefix(f"{prefix}.")
        if other not in in_memory:
            places.setdefault(other, place)
    return places


def is_skipped(model: Any, name: str) -> bool:
    """Whether transformers passes over this tensor of a checkpoint, as it does GPT-2's masks."""
    patterns = (*(model._keys_to_ignore_on_load_unexpected or ()), r"\.inv_freq$")
    return any(re.search(pattern, name) for pattern in patterns)


def _converted(
    model: Any, converter: Any, cut: int, in_memory: Mapping[str, Place]
) -> Iterator[tuple[str, Place]]:
    for operation in converter.operations:
        if getattr(operation, "check_dims", False):  # Saving would skip such a transposition.
            operation.check_dims = False
    saver = copy.copy(model)
    saver._weight_conversions = [converter]
    save = partial(_loading.revert_weight_conversion, saver)
    try:
        reverse = converter.reverse_transform()
        groups: dict[str, dict[str, Place]] = defaultdict(dict)
        for name, place in in_memory.items():
            first_name, pattern = reverse.rename_source_key(name)
            if pattern is not None:
                groups[first_name][name] = place
        for group in groups.values():
            yield from _traced(save, group, cut)
    except Exception as error:  # Not every conversion can be undone.
        _log.warning("updates cannot use the names %s: %r", converter.source_patterns, error)


def _traced(save: _Save, group: Mapping[str, Place], cut: int) -> Iterator[tuple[str, Place]]:
    with torch.inference_mode(False), _KeepViews():  # Inference mode forgets a view's base.
        blanks = {name: torch.empty(place.shape, device="meta") for name, place in group.items()}
        saved = save(dict(blanks))
    if sum(map(torch.numel, saved.values())) != sum(map(torch.numel, blanks.values())):
        raise ValueError("the conversion does more than move values")
    owners = {id(blank): group[name].owners for name, blank in blanks.items()}
    for name, tensor in saved.items():
        shape = tuple(tensor.shape)
        if owner := owners.get(id(tensor if tensor._base is None else tensor._base)):
            yield name, Place(owner, shape, cut, tensor.stride(), int(tensor.storage_offset()))
        else:
            everyone = tuple(place.owners[0] for place in group.values())
            yield name, Place(everyone, shape, cut, index=partial(_index, save, group, name))


def _index(save: _Save, group: Mapping[str, Place], name: str) -> Tensor:
    """Save the numbers 0, 1, 2 and so on, to see where each one goes."""
    sizes = [torch.Size(place.shape).numel() for place in group.values()]
    parts = zip(group.items(), torch.arange(sum(sizes)).split_with_sizes(sizes), strict=True)
    return save({key: part.view(place.shape) for (key, place), part in parts})[name]


class _KeepViews(TorchFunctionMode):
    """Makes `contiguous` do nothing, so that a slice of a tensor stays a view of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **kwargs or {})
