"""casckpt, exact and compact."""

import casckpt
from bench.tools.base import Tool
from bench.workloads import State, with_optimizer, without_optimizer


class Casckpt(Tool):
    name = label = "casckpt"
    settings = "defaults; fsyncs; each load opens the store anew"

    def open(self) -> None:
        keep = casckpt.Keep(last=self.last) if self.last else None
        self.run = casckpt.Run(self.folder, keep=keep, precision="compact" if self.is_compact else None)

    def save(self, step: int, state: State) -> None:
        self.run.save(step, state)

    def wait(self) -> None:
        self.run.wait()

    def load(self, step: int) -> State:
        with casckpt.Run(self.folder) as reader:
            return reader.load(step)

    def steps(self) -> list[int]:
        return self.run.steps()

    def close(self) -> None:
        self.run.close()


class CasckptCompact(Casckpt):
    name, label = "casckpt-compact", "casckpt, compact"
    settings = 'the same with `precision="compact"`, which is lossy; the state is laid out as an optimizer\'s'
    is_compact = True

    def save(self, step: int, state: State) -> None:
        super().save(step, with_optimizer(state))

    def load(self, step: int) -> State:
        return without_optimizer(super().load(step))
