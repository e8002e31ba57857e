"""PyTorch modules, and `torch.export` and TorchScript files. Only such a model imports PyTorch."""

import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.models.base import Capabilities, NumpyClassifier, Pullback, map_batches
from tfrobust.models.formats import ModelFormat, import_extra
from tfrobust.networks.storage import summarize_error
from tfrobust.utils.errors import InputError
from tfrobust.utils.layer_utils import override_attribute

_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".torchscript")


def _is_channels_first(shape: tuple[int | None, ...]) -> bool:
    """Takes the shape (N, ...) of a module's input. PyTorch's convention decides a tie."""
    return len(shape) == 4 and (shape[1] in (1, 3) or shape[3] not in (1, 3))


def _select_scores(outputs: Any) -> Any:
    """Returns the tensor of scores, which Hugging Face's models name `logits`."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    if isinstance(outputs, tuple | list) and len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs, Mapping | tuple | list):
        raise InputError("The module has several outputs. Return only the class scores.")
    return outputs


class TorchClassifier(NumpyClassifier):
    """Runs a module on its own device, in evaluation mode, and leaves it unchanged.

    Images reach it with their channels first, unless a loaded file declares otherwise.
    """

    capabilities = Capabilities()

    def __init__(self, module: Any, sample: np.ndarray) -> None:
        super().__init__(module, sample)
        self._torch = torch = sys.modules["torch"]
        tensors = (t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point())
        reference = next(tensors, torch.zeros(()))
        self._tensor_options = {"device": reference.device, "dtype": reference.dtype}
        shape = getattr(module, "declared_shape", (None,) * sample.ndim)
        self._fixed_size, self._is_transposed = shape[0], _is_channels_first(shape)
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        try:
            self.compute_logits(sample)
        except InputError:
            raise
        except Exception as error:  # The module's own code can raise any exception.
            layout = ", given with their channels first" if self._is_transposed else ""
            raise InputError(
                f"The module fails on examples of the shape {sample.shape[1:]}{layout}: "
                f"{summarize_error(error)}\nGive it channels-last data of its own size (for image "
                "files, see --image_size)."
            ) from error
        if not all(torch.equal(buffer.nan_to_num(), old.nan_to_num()) for buffer, old in buffers):
            for buffer, old in buffers:
                buffer.copy_(old)
            raise InputError(
                "The module updates its state on every call, as BatchNorm does in training. Call "
                "eval() before you export or trace it."
            )

    @staticmethod
    def accepts_model(model: Any, sample: np.ndarray) -> bool:
        return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)

    def _call_module(self, x: Any) -> Any:
        # An exported module refuses `eval()`, which sets the same attributes.
        with override_attribute(self.model.modules(), "training", lambda _: False):
            inputs = x.permute(0, 3, 1, 2) if self._is_transposed else x
            try:
                scores = _select_scores(self.model(inputs))
            except RuntimeError:  # `view` needs contiguous memory, which is slower otherwise.
                scores = _select_scores(self.model(inputs.contiguous()))
        return scores.reshape(len(x), -1).float()

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        def compute_batch(batch: np.ndarray) -> np.ndarray:
            return (
                self._call_module(self._torch.tensor(batch, **self._tensor_options)).cpu().numpy()
            )

        with self._torch.no_grad():
            return map_batches(compute_batch, x, self._fixed_size)

    def linearize_model(self, x: np.ndarray) -> tuple[np.ndarray, Pullback]:
        torch, size = self._torch, self._fixed_size or len(x)
        with torch.inference_mode(False), torch.enable_grad():
            inputs = torch.tensor(x, **self._tensor_options, requires_grad=True)
            batches = inputs[torch.arange(len(x) + -len(x) % size) % len(x)].split(size)
            scores = torch.cat(list(map(self._call_module, batches)))[: len(x)]

        def compute_gradients(weights: np.ndarray) -> np.ndarray:
            if not scores.requires_grad:  # The checks report a zero gradient.
                return np.zeros_like(x)
            cotangent = torch.tensor(weights, device=scores.device)
            (gradients,) = torch.autograd.grad(scores, inputs, cotangent, materialize_grads=True)
            return gradients.float().cpu().numpy()

        return scores.detach().cpu().numpy(), compute_gradients


def _load_exported_module(torch: Any, path: Path) -> Any:
    """Returns the module, with the `declared_shape` of its input and its own `input_shape`."""
    program = torch.export.load(path)
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise InputError(f"{path} must take one tensor; it takes {len(names)} arguments.")
    example = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"]
    module, shape = (
        program.module(),
        tuple(n if isinstance(n, int) else None for n in example.shape),
    )
    module.declared_shape = shape
    module.input_shape = (None, *shape[2:], shape[1]) if _is_channels_first(shape) else shape
    return module


def _load_module(path: Path, trust_model_code: bool) -> Any:
    torch = import_extra("torch", "torch", path)
    if path.suffix == ".pt2":
        return _load_exported_module(torch, path)
    members = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    if not any(name.endswith("/constants.pkl") for name in members):
        raise InputError(
            f"{path} is no TorchScript file. A file of torch.save lacks the model's code: save the "
            "model with torch.export.save as .pt2, or pass the module to tfrobust.evaluate."
        )
    return torch.jit.load(path, None if torch.cuda.is_available() else "cpu")


FORMAT = ModelFormat(
    description="a PyTorch file (.pt2 or TorchScript)",
    matches_path=lambda path: path.suffix in _SUFFIXES and path.is_file(),
    load_model=_load_module,
    runs_code=True,
)
