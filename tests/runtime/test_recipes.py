import copy
import inspect

import pytest
import torch
from torch import nn

import ddpsim

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
SHAPE |= {"num_key_value_heads": 1, "vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EVERYTHING = {"checkpointing": 0.5, "fused_norm": True, "chunked_loss": True}


def built(model_type, **fields):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE, **fields))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.train()


def trained(model, autocast=False, **inputs):
    """The output, and the loss with every gradient."""
    tokens = torch.arange(3 * 11).view(3, 11) * 7 % 97
    with torch.autocast("cpu", enabled=autocast):
        output = model(input_ids=tokens, labels=tokens.masked_fill(tokens % 5 == 0, -100), **inputs)
    (output.loss / 3).backward()
    return output, {"loss": output.loss} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("model_type", "fields", "recipe"),
    [
        ("llama", {"tie_word_embeddings": True}, EVERYTHING),
        ("llama", {}, {"checkpointing": "ops"}),
        ("llama", {}, {"checkpointing": "ops", "compile": True, "chunked_loss": True}),
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0}, EVERYTHING),
        ("cohere", {}, EVERYTHING),
        ("phi", {}, EVERYTHING),
        ("mixtral", {"output_router_logits": True}, EVERYTHING),
    ],
)
def test_a_recipe_leaves_the_loss_and_the_gradients_alone(model_type, fields, recipe):
    plain, changed = built(model_type, **fields), built(model_type, **fields)
    ddpsim.apply_recipe(changed, **recipe)
    output, results = trained(changed)
    torch.testing.assert_close(results, trained(plain)[1], rtol=1e-3, atol=1e-5)
    assert (output.logits is None) == ("chunked_loss" in recipe)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_chunked_loss_under_autocast_and_a_trainers_count_of_tokens(with_lora):
    plain = built("llama")
    if with_lora:
        peft = pytest.importorskip("peft")
        plain = peft.get_peft_model(plain, peft.LoraConfig(r=2, init_lora_weights=False))
    changed = copy.deepcopy(plain)
    ddpsim.apply_recipe(changed, chunked_loss=True)
    results, expected = (trained(each, autocast=True, num_items_in_batch=50)[1] for each in (changed, plain))
    torch.testing.assert_close(results, expected, rtol=0.02, atol=2e-3)


def test_a_changed_model_still_evaluates_and_can_be_copied():
    model = built("llama")
    signature = inspect.signature(model.forward)
    ddpsim.apply_recipe(model, **EVERYTHING)
    assert inspect.signature(model.forward) == signature
    twin = copy.deepcopy(model)
    assert all(gradient is not None for gradient in trained(twin)[1].values())
    assert all(weight.grad is None for weight in model.parameters())
    assert trained(model.eval())[0].logits.shape == (3, 11, 97)


def test_another_kind_of_model_is_refused():
    with pytest.raises(ddpsim.InputError, match="give a Transformers model"):
        ddpsim.apply_recipe(nn.Linear(2, 2), checkpointing=True)
