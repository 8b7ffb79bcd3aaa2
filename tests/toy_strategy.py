"""A fourth strategy, which ddpsim does not know: backward runs to its end, and one all-reduce follows."""

from dataclasses import dataclass

from ddpsim.data.settings import Settings
from ddpsim.strategies.base import Strategy


@dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    strategy = "toy"

    bucket_count: int = 1


class Toy(Strategy[ToySettings, None]):
    settings_type = ToySettings
    title = "the toy step"
    searched = ("bucket_count",)

    def schedule(self, layout, *, described=False):
        step, gradients, count = self.builder(described), self.workload.gradients, self.settings.bucket_count
        step.finish(self.make_pass("forward"))
        step.finish(self.make_pass("backward"))
        for members in filter(None, (gradients[k::count] for k in range(count))):
            size_bytes = sum(gradient.size_bytes for gradient in members)
            [reduction] = self.collectives("reduction", self.all_reduce, [size_bytes])
            reduction.params = tuple(gradient.name for gradient in members)
            reduction.size_bytes = reduction.sent_bytes = size_bytes
            step.launch(reduction)
            step.wait(reduction)
        step.compute("optimizer", *self.update_s("optimizer"))
        return step.schedule(0.0, self.resident_bytes() | {"gradients": self.workload.size_bytes})

    def stages(self):
        return [[{"bucket_count": count} for count in (1, 2, 4)]]
