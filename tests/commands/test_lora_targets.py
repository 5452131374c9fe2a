"""--lora-targets through the commands. tests/trainer/test_lora.py compares its gradients with PEFT's."""

import json
from pathlib import Path

import peft
import pytest
import transformers
import yaml
from safetensors.numpy import load_file

import llmhip as api
from llmhip._formats.adapters import read_adapters
from tests.commands.test_adapters import (
    PROSE,
    SHORT,
    _work_in_a_fresh_folder,  # noqa: F401  (an autouse fixture)
    first_val_loss,
    held_loss,
    save_base,
)
from tests.support.adapters import SOME_TARGETS, targeting, with_adapters
from tests.support.encoders import save_encoder
from tests.support.helpers import llmhip

TRAIN = f"train {SHORT} -t 64 --init base --lora 3"


def run(command, status=0):
    return llmhip(*command.split(), status=status)


def exported(folder):
    api.convert(folder, f"{folder}-adapter", adapter=True)
    return load_file(f"{folder}-adapter/adapter_model.safetensors")


def adapted_in(folder):
    return {key.split(".")[-3] for key in exported(folder)}


@pytest.mark.parametrize(
    ("family", "names", "optimizer"),
    [
        *((*each, "adamw") for each in SOME_TARGETS),
        ("llama", "k_proj", "muon"),
        ("llama", "v_proj", "adamw8"),
        ("qwen3_moe", "experts.down_proj", "adamw"),
    ],
)
def test_the_export_has_pefts_adapters_and_is_the_model_that_was_trained(family, names, optimizer):
    base, tokenizer = save_base(family)
    pefts = with_adapters(base, r=3, **targeting(names))
    pefts.save_pretrained("pefts")
    before = held_loss(base, tokenizer)
    options = {"steps": 12, "batch_size": 2, "seq_len": 64, "learning_rate": 1e-2, "val_data": "held.txt"}
    options |= {"precision": "fp32", "optimizer": optimizer, "lora": 3, "lora_targets": names.split(",")}
    trained = api.train("text.txt", init="base", out="run", on_event=len, **options)

    ours, theirs = exported("run"), load_file("pefts/adapter_model.safetensors")
    assert {key: x.shape for key, x in ours.items()} == {key: x.shape for key, x in theirs.items()}
    assert trained.val_loss != pytest.approx(before, rel=1e-4)
    loaded = peft.PeftModel.from_pretrained(base, "run-adapter")
    assert held_loss(loaded, tokenizer) == pytest.approx(trained.val_loss, rel=1e-5)
    assert sum("lora_" in name for name, _ in loaded.named_parameters()) == len(ours)
    facts = json.loads(run("inspect run --json"))["model"]
    assert facts["parameters"] == pefts.get_nb_trainable_parameters()[0]
    api.convert("run", "merged"), api.convert("run-adapter", "merged again")
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("merged", "merged again")}) == 1


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8", "muon"])
def test_the_rest_of_a_fused_matrix_stays_untouched(optimizer):
    """The adapters of q_proj, k_proj and v_proj are stored as one, in that order."""
    save_base()
    flags = f"--lora-targets q_proj,v_proj --optimizer {optimizer} --base-bits 4 --precision bf16 -c 0.5"
    run(f"{TRAIN} {flags} -x 3 -o run"), run("train -o run -x 6")
    adapters = read_adapters(Path("run/model_00000006.safetensors"))
    assert len(adapters.pairs) == adapters.config.layers
    for down, up in ((adapters.weights[x.name] for x in pair.halves) for pair in adapters.pairs):
        for half in (down, up.T):
            assert [half[first : first + 3].any() for first in (0, 3, 6)] == [True, False, True]


def test_a_run_keeps_its_targets():
    save_base()
    Path("job.yaml").write_text("lora_targets: [v_proj, q_proj]\nschedule: constant\n")
    run(f"{TRAIN} --config job.yaml -o whole"), run(f"{TRAIN} --config job.yaml -x 3 -o parts")
    assert "--lora-targets was q_proj,v_proj and is now q_proj" in run(
        "train -o parts --lora-targets q_proj", status=1
    )
    run("train -o parts -x 4 --lora-targets v_proj,q_proj"), run("train -o parts -x 6")
    whole, parts = (load_file(f"{name}/model_00000006.safetensors") for name in ("whole", "parts"))
    assert all((whole[name] == parts[name]).all() for name in whole)

    run(f"train {SHORT} --init whole -o next")
    assert yaml.safe_load(Path("next/settings.yaml").read_text())["lora_targets"] == "q_proj,v_proj"
    assert adapted_in("next") == {"q_proj", "v_proj"}


def test_adapters_are_trained_on_with_other_targets_but_none_is_lost():
    base, tokenizer = save_base()
    theirs = with_adapters(base, target_modules=["q_proj", "v_proj"])
    theirs.save_pretrained("adapter")
    on = f"train {SHORT} -t 64 --lora-targets"
    assert first_val_loss(f"{on} q_proj,v_proj --init adapter -o same") == pytest.approx(
        held_loss(theirs, tokenizer), rel=1e-5
    )
    assert adapted_in("same") == {"q_proj", "v_proj"}
    score = json.loads(run("inspect same --json"))["model"]["val_loss"]
    wider = f"{on} q_proj,k_proj,v_proj,up_proj --init same -o wider"
    assert first_val_loss(wider) == pytest.approx(score, rel=1e-5)
    assert all(values.any() for values in exported("wider").values())
    assert "leaves out v_proj, which the adapters" in run(f"{on} q_proj --init adapter -o no", status=1)


def test_the_plan_counts_only_the_targets(capfd):
    save_base("qwen3_moe")

    def gradients(flags):
        run(f"plan {flags} --memory 1GiB --json")
        return json.loads(capfd.readouterr().out)["gradient_bytes"]

    every, attention = gradients("base --lora 8"), "q_proj,k_proj,v_proj,o_proj"
    assert gradients(f"base --lora 8 --lora-targets {attention},gate_proj,up_proj,down_proj") == every
    run(f"{TRAIN} --lora 8 --lora-targets {attention} -o run")
    assert gradients("run") == gradients(f"base --lora 8 --lora-targets {attention}") < every
    # Each of GPT-2's 12 layers has 8 x 768 and 2,304 x 8 in fp32.
    assert gradients("d12 --lora 8 --lora-targets c_attn") == 12 * 8 * (768 + 2304) * 4


@pytest.mark.parametrize(
    ("family", "names", "message"),
    [
        (
            "gpt2",
            "q_proj",
            "adapt 'q_proj' in this model. Choose from c_attn, attn.c_proj, c_fc, mlp.c_proj,",
        ),
        ("llama", "q_proj,lm_head", "adapt 'lm_head' in this model. Choose from q_proj, k_proj, v_proj, o_"),
        ("llama", "layers.0.self_attn.q_proj", "leaves out model.layers.1.self_attn.q_proj"),
        ("qwen3_moe", "gate_proj", "o_proj, experts.gate_up_proj, experts.down_proj, or give all-linear."),
        ("llama", ",", "names nothing"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(family, names, message):
    save_base(family)
    for command in (f"{TRAIN} -o run", "plan base --lora 3"):
        assert message in run(f"{command} --lora-targets {names}", status=2)
    assert not Path("run").exists()


def test_targets_need_adapters():
    save_base()
    assert "Add --lora 16" in run(f"train {SHORT} --init base --lora-targets q_proj -o run", status=2)


@pytest.mark.parametrize("names", ["all-linear", "attention.output.dense,value"])
def test_an_encoders_export_targets_just_the_modules_that_have_adapters(names):
    save_encoder("base", "bert")
    words = PROSE.split()
    pairs = [{"anchor": " ".join(words[:n]), "positive": " ".join(words[-n:])} for n in range(1, 5)]
    options = {"task": "pair", "steps": 1, "val_fraction": 0, "lora": 2, "lora_targets": names}
    api.train(pairs, init="base", out="run", on_event=len, **options)
    ours, config = exported("run"), peft.LoraConfig.from_pretrained("run-adapter")
    theirs = peft.get_peft_model(transformers.AutoModel.from_pretrained("base"), config)
    assert ours.keys() == peft.get_peft_model_state_dict(theirs).keys()
