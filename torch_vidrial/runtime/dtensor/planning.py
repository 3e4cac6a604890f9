"""Which letter of the roles each dimension of the mesh splits. All ranks come to the same plan."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_vidrial.runtime.roles import Role


def _chunk(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the size of a rank's part, as `Shard` cuts it."""
    step = -(-size // ranks)
    return rank * step, min(step, size - rank * step)


def _bytes_moved(x: DTensor, have: Placement, want: Placement, ranks: int) -> float:
    """Roughly, by each rank."""
    if have == want or have.is_replicate():
        return 0
    size = x.numel() * x.element_size()
    if have.is_partial():
        return size * (1 + want.is_replicate())
    return size if want.is_replicate() else size / ranks


@dataclass
class Plan:
    tensors: Mapping[str, DTensor]
    dims: Mapping[str, str]
    roles: Mapping[str, Role]
    # One of each for every dimension of the mesh. With no letter, its ranks all do the same work.
    letters: list[str | None] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    layouts: list[dict[str, Placement]] = field(default_factory=list)

    def dim(self, name: str, letter: str | None) -> int | None:
        own = self.dims[name]
        return own.index(letter) if letter and letter in own else None

    def sizes(self, letter: str) -> dict[str, int]:
        dims = {name: self.dim(name, letter) for name in self.tensors}
        return {name: self.tensors[name].shape[d] for name, d in dims.items() if d is not None}

    def size(self, letter: str) -> int:
        """The largest, if heads are grouped or something is broadcast."""
        return max(self.sizes(letter).values())

    def part(self, letter: str, coordinate: list[int]) -> tuple[int, int]:
        """Where a rank's part of a letter starts, and its size."""
        start, size = 0, self.size(letter)
        for split, ranks, rank in zip(self.letters, self.ranks, coordinate, strict=True):
            if split == letter:
                offset, size = _chunk(size, ranks, rank)
                start += offset
        return start, size

    def of_input(self, name: str) -> tuple[Placement, ...]:
        return tuple(layout[name] for layout in self.layouts)

    def of_gradient(self, name: str) -> tuple[Placement, ...]:
        pairs = zip(self.letters, self.of_input(name), strict=True)
        return tuple(Partial() if letter and own.is_replicate() else own for letter, own in pairs)

    def of_result(self, letters: str) -> tuple[Placement, ...]:
        return tuple(
            Replicate() if x is None else Shard(letters.index(x)) if x in letters else Partial()
            for x in self.letters
        )

    def layout_for(self, letter: str | None, ranks: int) -> dict[str, Placement] | None:
        """The inputs' placements if the next dimension splits this letter, or None if it cannot."""
        layout: dict[str, Placement] = dict.fromkeys(self.tensors, Replicate())
        if letter is None:
            return layout
        earlier = [n for x, n in zip(self.letters, self.ranks, strict=True) if x == letter]
        whole, before = self.size(letter), math.prod(earlier)
        parts = [whole]
        for count in (*earlier, ranks):
            parts = [_chunk(size, count, rank)[1] for size in parts for rank in (0, count - 1)]
        if min(parts) <= 0:
            return None
        for name, size in self.sizes(letter).items():
            shared = letter in self.roles[name].shared
            if size == whole or (size % (before * ranks) == 0 and whole % size == 0):
                layout[name] = Shard(self.dims[name].index(letter))
                continue
            # Else each rank's part must lie within one group, whose slice it then shares.
            in_one_group = whole % (before * ranks) == 0 and size and before * ranks % size == 0
            if not (shared and (size == 1 or in_one_group)):
                return None
        return layout


def cheapest(plan: Plan, mutated: Collection[str]) -> Plan:
    """For each dimension of the mesh in turn, the split that moves the fewest bytes."""
    tensors, used = plan.tensors, "".join(plan.dims.values())
    letters = [None, *dict.fromkeys(x for x in used if x != "-")]
    for axis, ranks in enumerate(next(iter(tensors.values())).device_mesh.shape):
        have, options = {name: x.placements[axis] for name, x in tensors.items()}, []
        for letter in letters:
            want = plan.layout_for(letter, ranks)
            if want and all(want[name] == have[name] for name in mutated):
                moved = sum(_bytes_moved(x, have[n], want[n], ranks) for n, x in tensors.items())
                options.append((moved, letter, want))
        if not options:
            found = ", ".join(f"{name} is {tensors[name].placements}" for name in mutated)
            raise ValueError(f"{found}: the op cannot be split so, and updates it in place")
        _, letter, layout = min(options, key=lambda option: option[0])
        plan.letters.append(letter)
        plan.ranks.append(ranks)
        plan.layouts.append(layout)
    return plan
