"""--patience, against Transformers' own callback."""

from types import SimpleNamespace

import pytest
from transformers import EarlyStoppingCallback

EVERY = 3
FLAGS = f"-x 90 -l 3e-3 -v {EVERY} -m 2"


def step_that_transformers_stops_at(losses, patience, threshold):
    callback, state = EarlyStoppingCallback(patience, threshold), SimpleNamespace(best_metric=None)
    arguments = SimpleNamespace(metric_for_best_model="loss", greater_is_better=False)
    control = SimpleNamespace(should_training_stop=False)
    for count, loss in enumerate(losses, 1):
        callback.on_evaluate(arguments, state, control, {"eval_loss": loss})
        state.best_metric = min(losses[:count])
        if control.should_training_stop:
            return count * EVERY
    raise AssertionError("it never stops")


@pytest.mark.parametrize(("patience", "gain"), [(1, 0), (3, 0), (2, 0.05), (4, 100)])
def test_a_run_ends_where_transformers_would_end_it(tiny, patience, gain):
    whole = tiny(FLAGS)
    end = step_that_transformers_stops_at(whole.of("val", "loss")[1:], patience, gain)
    early = tiny(f"{FLAGS} --patience {patience} --min-gain {gain} -o run")
    assert early.losses == whole.losses[:end]
    assert f"Ending early at step {end}" in early.notes
    assert tiny.saved("run", end)


def test_the_wait_goes_on_after_resuming_and_an_ended_run_stays_ended(tiny):
    flags = f"{FLAGS} --min-gain 100 -o run -y 1"
    tiny(f"{flags} --patience 3 --stop-at 7")
    assert tiny(f"{flags} --patience 3").of("step", "step") == [8, 9, 10, 11, 12]
    assert tiny(f"{flags} --patience 3").losses == []
    assert tiny(f"{flags} --patience 4").of("step", "step") == [13, 14, 15]


def test_ranks_end_together(tiny):
    assert len(tiny(f"{FLAGS} --min-gain 100 --patience 1 -o run -y 1", ranks=2).losses) == 2 * EVERY
