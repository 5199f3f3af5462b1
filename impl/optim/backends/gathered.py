"""Steps sharded parameters whose shards would cut blocks: every rank steps the whole, and keeps its part."""

from collections.abc import Callable, Sequence

from truestep.impl.compiler.program import Program
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars


class Gathered(Backend):
    def __init__(
        self,
        program: Program,
        entries: Sequence[Description],
        lower: Callable[[Program, Sequence[Description]], Backend],
    ) -> None:
        super().__init__(program, entries)
        self._shards = [entry.shard for entry in entries if entry.shard]
        wholes = [x._replace(length=x.shard.length, shard=None) for x in entries if x.shard]
        self._whole = lower(program, wholes)
        self.scalars = self._whole.scalars
        scales = [program.parts[key][1] for key, encoding in program.encodings.items() if encoding == "8bit"]
        self._sharded = [x for x in program.columns if x not in (*scales, *program.per_tensor_keys)]
        """Every rank has all of the other columns."""

    def step(self, lists: Lists, scalars: Scalars) -> None:
        for i, place in enumerate(scalars.present):
            shard, own = self._shards[place], {name: column[i] for name, column in lists.items()}
            whole = own | {name: shard.gather(own[name]) for name in self._sharded}
            row = scalars.which[i]
            alone = Scalars(scalars.rows[row : row + 1], [0], [place], scalars.skip)
            self._whole.step({name: [x] for name, x in whole.items()}, alone)
            for name in self._sharded:
                if name in self.program.written:
                    own[name].copy_(shard.cut(whole[name]))
