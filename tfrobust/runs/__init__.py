"""Storage: the run directory, checkpoints and the model file, with their format versions."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from tfrobust.commands.evaluate import evaluate_file as evaluate_file
else:
    # `runs.evaluate_file` is the public name of the evaluate command.
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        "tfrobust", submod_attrs={"commands.evaluate": ["evaluate_file"]}
    )
