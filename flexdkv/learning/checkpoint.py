"""A run's parameters and optimiser state, in a file that holds no code."""

from pathlib import Path
from typing import Any

from flexdkv.files import PathLike, read_tensors, write_tensors
from flexdkv.learning.recipe import Recipe

_KIND, _VERSION = "checkpoint", 1


class Checkpoint:
    """`settings` (JSON values) holds whatever decides the result; a file made with others is refused."""

    def __init__(self, path: PathLike, settings: dict[str, Any]) -> None:
        self.path, self.settings = Path(path), settings

    def save(self, recipe: Recipe, step: int) -> None:
        tensors = {f"state/{name}": tensor for name, tensor in recipe.state.state_dict().items()}
        for index, moments in recipe.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
        write_tensors(self.path, _KIND, _VERSION, tensors, {"step": step, "settings": self.settings})

    def read(self, recipe: Recipe) -> tuple[int, dict[str, Any]] | None:
        """The steps done and the saved tensors, if a run was interrupted."""
        if not self.path.exists():
            return None
        tensors, header, _ = read_tensors(self.path, _KIND, _VERSION)
        step, saved = header.get("step"), header.get("settings")
        if not isinstance(saved, dict) or type(step) is not int:
            raise self._damaged()
        if changed := [name for name, value in self.settings.items() if saved.get(name) != value]:
            raise ValueError(
                f"{self.path} is from a run with another {', '.join(changed)}: "
                "repeat that run's options to resume it, or delete the file to start afresh"
            )
        shapes: dict[str, Any] = {f"state/{name}": x.shape for name, x in recipe.state.state_dict().items()}
        for index, x in enumerate(recipe.state.parameters() if step else ()):  # AdamW's, after its first step
            shapes |= {f"{index}/step": (), f"{index}/exp_avg": x.shape, f"{index}/exp_avg_sq": x.shape}
        if not 0 <= step <= recipe.steps or shapes != {name: x.shape for name, x in tensors.items()}:
            raise self._damaged()
        return step, tensors

    def _damaged(self) -> ValueError:
        return ValueError(f"{self.path} is not a valid checkpoint: delete it to start afresh")


def restore(recipe: Recipe, tensors: dict[str, Any]) -> None:
    groups: dict[str, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = tensor
    recipe.state.load_state_dict(groups.pop("state"))
    moments = {int(index): values for index, values in groups.items()}
    recipe.optimizer.load_state_dict({**recipe.optimizer.state_dict(), "state": moments})
