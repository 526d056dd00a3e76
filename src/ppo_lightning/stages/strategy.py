"""Lightning's FSDP2 strategy, with checkpoints that are the same as those of one process."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor

from ppo_lightning.models.weights import like, whole


class ShardedStrategy(ModelParallelStrategy):
    """Lightning's own would gather the frozen weights too, and name the optimizer's state in its own way."""

    def __init__(self, ranks: int, backend: str | None = None) -> None:
        super().__init__(ranks, 1, save_distributed_checkpoint=False, process_group_backend=backend)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False  # So that a checkpoint is refused before the run writes anything.

    def model_to_device(self) -> None:
        """Do nothing: sharding has placed the weights, and offloaded ones must stay on the host."""

    def on_first_rank(self, tensor: Tensor) -> Tensor:
        """Gather a tensor into the first rank's host memory. The others keep nothing."""
        gathered = whole(tensor)
        return gathered.cpu() if self.is_global_zero else gathered.new_empty(0)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}  # The stage fills it in.

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        saved = optimizer.state_dict()
        states = saved["state"].items()
        return saved | {"state": {n: {name: self.on_first_rank(x) for name, x in state.items()} for n, state in states}}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self.lightning_module.load_state_dict(checkpoint["state_dict"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = {
            number: {name: like(x, weights[number]) if x.ndim else x for name, x in state.items()}
            for number, state in saved["state"].items()
        }
        optimizer.load_state_dict(saved | {"state": states})
