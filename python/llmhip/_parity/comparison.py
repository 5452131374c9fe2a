"""Judges a trainer's numbers against float64 PyTorch, and says where they part."""

import math
from dataclasses import dataclass

import numpy as np

from llmhip._formats.model import Array, Config, Tensor, pad_rows

# Pretrained GPT-2 124M strains this. Its gradients magnify rounding in the softmax, and PyTorch's own fp32 is
# off by up to 1.1e-3 on a 4 x 64 batch.
FP32_LIMIT = 1e-4
# On a CPU, PyTorch's bf16 layer-norm gradients are less accurate than its others, so their limits are wider.
# A low learning rate widens those of early losses, as PyTorch too rounds away updates below the last bit.
BF16_FACTOR = 2  # times the error of PyTorch's own bf16
STANDARD_ERRORS = 3

NORM = "gradient norm"
_ONE_FOR_EACH_HEAD = ("decay", "stepb", "skip")


@dataclass(frozen=True)
class Trace:
    """One training run. All but the losses is of its first step."""

    logits: Array
    gradients: dict[str, Array]
    norm: float
    losses: Array  # (steps, tokens), or (steps, 1) where only the mean is known


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # relative to float64
    limit: float
    values: tuple[float, float] | None = None  # of a scalar: the trainer's, and float64's

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        values = "".join(f"{value:13.6f}" for value in self.values or ())
        verdict = "ok" if self.passed else "OFF"
        return f"{self.name:<26}{values:26}{self.error:11.2e}{self.limit:11.2e}  {verdict}"


@dataclass(frozen=True)
class Report:
    title: str
    first_step: list[Check]  # in the order computed, so the first that is off is nearest to the cause
    losses: list[Check]
    early_stop: str = ""  # what the trainer said, if it did not finish

    @property
    def checks(self) -> list[Check]:
        return self.first_step + self.losses

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def verdict(self) -> str:
        if not self.failures:
            return f"PASS: all {len(self.checks)} checks are within their limits."
        first = self.failures[0].name
        return f"FAIL: {len(self.failures)} of {len(self.checks)} checks are off. The first is {first}."

    def __str__(self) -> str:
        heading = f"{'':26}{'trainer':>13}{'float64':>13}{'rel. error':>11}{'limit':>11}"
        rows = [*map(str, self.checks), *self.early_stop.splitlines()]
        return "\n".join([f"{self.title}, against PyTorch in float64", heading, *rows, self.verdict])


def compare(config: Config, ours: Trace, exact: Trace, rival: Trace | None) -> list[Check]:
    """`rival` is PyTorch in bf16, which sets the limits, or None for fp32."""
    errors = _tensor_errors(config, ours, exact)
    values = {NORM: (ours.norm, exact.norm)}
    for step, (loss, truth) in enumerate(zip(ours.losses.mean(1), exact.losses.mean(1), strict=True), 1):
        values[_loss_name(step)] = loss, truth
    errors |= {name: _ratio(abs(value - truth), truth) for name, (value, truth) in values.items()}

    if rival:
        rival_errors = _tensor_errors(config, rival, exact) | _scalar_error_bounds(rival, exact)
        # The error of a few numbers is a matter of luck. The layer's projection sums the same tokens' terms.
        for tensor in (each for each in config.tensors() if each.kind in _ONE_FOR_EACH_HEAD):
            names = _gradient_name(tensor), _gradient_name(tensor._replace(kind="scaninw"))
            rival_errors[names[0]] = max(rival_errors[name] for name in names)
        limits = {name: BF16_FACTOR * error for name, error in rival_errors.items()}
    else:
        limits = dict.fromkeys(errors, FP32_LIMIT)

    return [Check(name, error, limits[name], values.get(name)) for name, error in errors.items()]


def _tensor_errors(config: Config, trace: Trace, exact: Trace) -> dict[str, float]:
    """The logits, then the gradients in backward order."""

    def depth(tensor: Tensor) -> int:
        return (
            tensor.layer
            if tensor.layer is not None
            else -1
            if tensor.kind in ("wte", "wpe", "inputnormw")
            else config.layers
        )

    errors = {"logits": _relative_error(trace.logits, exact.logits)}
    for tensor in sorted(config.tensors(), key=depth)[::-1]:
        values, truth = trace.gradients[tensor.name], exact.gradients[tensor.name]
        if len(values) > len(truth):
            truth = pad_rows(truth, len(values))  # a trainer's padding must have no gradient
        errors[_gradient_name(tensor)] = _relative_error(values, truth)
    return errors


def _scalar_error_bounds(rival: Trace, exact: Trace) -> dict[str, float]:
    """A tensor's error averages over its elements, but a scalar's is a single draw, which may be near zero
    by luck: of two equally good programs, one is twice as far off as the other three times in ten. So
    PyTorch's error in a scalar is taken as a bound, worked out from the elements behind that scalar."""
    # A norm is off by no more than its vector is.
    distances = [_norm(rival.gradients[name] - truth) for name, truth in exact.gradients.items()]
    bounds = {NORM: _ratio(math.hypot(*distances), exact.norm)}
    # A loss is a mean over tokens, so its error has a confidence interval.
    for step, (losses, truth) in enumerate(zip(rival.losses, exact.losses, strict=True), 1):
        errors = losses - truth
        standard_error = _norm(errors) / len(errors)
        bounds[_loss_name(step)] = _ratio(abs(errors.mean()) + STANDARD_ERRORS * standard_error, truth.mean())
    return bounds


def _gradient_name(tensor: Tensor) -> str:
    return f"gradient of {tensor.name}"


def _loss_name(step: int) -> str:
    return f"loss at step {step}"


def _relative_error(values: Array, truth: Array) -> float:
    return _ratio(_norm(values - truth), _norm(truth))


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))


def _ratio(error: float, size: float) -> float:
    return float(error / size if size else error)
