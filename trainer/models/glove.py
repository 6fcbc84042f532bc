"""GloVe (Pennington et al., 2014): dot products fit the logarithms of co-occurrence counts.

A pair that is counted x times costs
min(x / x_max, 1) ** alpha * (words[i] . contexts[j] + both biases - log x) ** 2 / 2.
"""

from typing import TYPE_CHECKING, Any

from ..config.words import GLOVE_TABLES, GloveConfig
from ..data.prepare.text import KEY_FILE
from ..data.prepared import DataSummary, PreparationContext, PreparedDataset
from ..export.vectors import GloveVectors
from ..tasks.performance import Workload
from ..tasks.vector_composition import VectorComposition
from ..tasks.words.model import WordDefinition

if TYPE_CHECKING:
    from ...sharding.comm.world import World
    from ..tasks.task import Task

Config = GloveConfig


class GloveDefinition(WordDefinition):
    VECTORS = GloveVectors
    config: GloveConfig

    def prepare_data(self, context: PreparationContext) -> DataSummary:
        from ..data.prepare.cooccurrences import count_cooccurrences

        summary = super().prepare_data(context)
        summary.examples["train"] = count_cooccurrences(context, self.config.model.window)
        summary.key_files = dict.fromkeys(GLOVE_TABLES, KEY_FILE)
        return summary

    def get_preparation_settings(self) -> dict[str, Any]:
        return super().get_preparation_settings() | {"window": self.config.model.window}

    def get_vector_composition(self) -> VectorComposition:
        return VectorComposition(GloveVectors.AUXILIARY_TABLES, signature="words + contexts")

    def estimate_workload(self, data: PreparedDataset, rank_count: int) -> Workload:
        from ..tasks.words.glove import estimate_glove_workload

        return estimate_glove_workload(self.config, data, rank_count)

    def create_task(self, world: "World", data: PreparedDataset) -> "Task":
        from ..tasks.words.glove import GloveTask

        return GloveTask(self.config, world, data)
