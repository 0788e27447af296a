"""A plain PEFT LoRA that was made elsewhere."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from editledger.errors import BadInput
from editledger.recipes.base import Given
from editledger.schema.fields import Inside

if TYPE_CHECKING:
    from editledger.adapters.factors import Adapter
    from editledger.models.checkpoint import Checkpoint
    from editledger.record.workspace import Workspace


class Imported(Given):
    description = "It is an adapter made elsewhere, and pinned by hash."

    recipe: Literal["adapter"]
    adapter: Inside
    """A PEFT LoRA folder. It is pinned by hash and not copied."""

    def sources(self, workspace: Workspace) -> list[str]:
        from editledger.adapters.lora import CONFIG, WEIGHTS, plain_config

        folder = workspace.path(self.adapter)
        if not folder.is_dir():
            raise BadInput(f"There is no adapter folder {self.adapter} in the workspace. Copy the PEFT folder there.")
        plain_config(folder)
        return [f"{self.adapter.rstrip('/')}/{name}" for name in (CONFIG, WEIGHTS)]

    def update(self, workspace: Workspace, checkpoint: Checkpoint) -> Adapter:
        from editledger.adapters.lora import read_lora

        return read_lora(workspace.path(self.adapter), checkpoint)


RECIPE = Imported
