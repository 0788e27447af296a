"""A toy recipe: rescale what each writer writes at the end of a text."""

from typing import Literal

from editledger.recipes.base import OnWriters
from editledger.schema.fields import Material


class LastWord(OnWriters):
    description = "It rescales what these matrices write at a text's last word."

    recipe: Literal["last-word"]
    sample: Material

    def fit(self, study):
        from editledger.recipes import Fit, rescale, unit

        writes = study.outputs(study.ends([study.file(self.sample).read_text()]))
        return Fit({writer.path: rescale(unit(writes[writer.path])) for writer in study.writers})


RECIPE = LastWord
