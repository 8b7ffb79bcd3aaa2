import json
import sys
from unittest.mock import patch

import pytest
import torch

import ddpsim
from ddpsim import estimate_config
from ddpsim.formats.model_configs import is_model_config, looks_like_hub_name, read_model_config
from ddpsim_torch.measure.estimation import config_estimator

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "vocab_size": 1000, "torch_dtype": "bfloat16", **SMALL}


@pytest.fixture
def saved(tmp_path):
    def save(config, name="config.json", encoding="utf-8"):
        (tmp_path / name).write_text(config if isinstance(config, str) else json.dumps(config), encoding=encoding)
        return str(tmp_path / name)

    return save


def peak_bytes(workload):
    return max(size_bytes for _, size_bytes in (*workload.activations.forward, *workload.activations.backward))


def test_a_config_is_told_from_other_files(saved, tmp_path):
    assert not is_model_config(str(tmp_path))
    assert all(map(is_model_config, [saved(LLAMA, "llama.json", "utf-16"), saved("{broken"), str(tmp_path)]))
    ddpsim.Workload.preset("resnet50").save(tmp_path / "config.json")
    assert not any(map(is_model_config, [str(tmp_path / "config.json"), saved("1,2", "curve.csv"), "gpt2"]))
    assert list(map(looks_like_hub_name, ["Qwen/Qwen2.5-7B", "runs/workload.json", "gpt2"])) == [True, False, False]


def test_whatever_would_fetch_code_is_left_out(saved):
    remote = {"auto_map": {"AutoConfig": "a.B"}, "_attn_implementation": "a/b", "quantization_config": {"bits": 4}}
    assert read_model_config(saved(LLAMA | remote | {"text_config": remote})) == (LLAMA | {"text_config": {}}, True)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ('{"model_type": "llama",}', {}, "config.json: is not valid JSON"),
        ("[]", {}, "holds a list"),
        ({"peft_type": "LORA"}, {}, 'has no "model_type"'),
        (LLAMA | {"num_hidden_layers": 10**9}, {}, "num_hidden_layers is 1000000000"),
        (LLAMA, {"batch": 0}, "batch is 0"),
        (LLAMA, {"precision": "fp8"}, "precision is 'fp8'"),
        (LLAMA, {"checkpointing": 1.5}, "checkpointing is 1.5"),
        (LLAMA, {"checkpointing": "all"}, "checkpointing is 'all'"),
        (LLAMA, {"lora_targets": ["q_proj"]}, "without lora_rank"),
        (LLAMA, {"lora_rank": 4, "lora_targets": "q_proj"}, "give a list of names"),
        (LLAMA, {"optimizer": "sgd"}, "optimizer is 'sgd'"),
        (LLAMA, {"gpu": "V100"}, "has no bfloat16"),
        (LLAMA, {}, r"pip install 'ddpsim\[transformers\]'"),
    ],
)
def test_refusals_that_need_no_transformers(saved, monkeypatch, config, options, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ddpsim.InputError, match=message):
        estimate_config(saved(config), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, {}, "does not know the model_type 'mine'"),
        ({"model_type": "vit"}, {}, "not a language model"),
        (LLAMA | {"hidden_size": "wide"}, {}, "cannot build this model"),
        ({"model_type": "bert", **SMALL}, {"seq": 1024}, "has 512 positions"),
        ({"model_type": "mamba", "num_hidden_layers": 2}, {}, "only Transformers' fallback"),
        ({"model_type": "bert", **SMALL}, {"chunked_loss": True}, "leave out chunked_loss"),
        (LLAMA, {"lora_rank": 4}, r"pip install 'ddpsim\[peft\]'"),
    ],
)
def test_refusals(saved, monkeypatch, config, options, message):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ddpsim.InputError, match=message):
        estimate_config(saved(config), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "LlamaForCausalLM"),
        ({"model_type": "mixtral", "num_key_value_heads": 2, **SMALL}, "MixtralForCausalLM"),
        ({"model_type": "opt", **SMALL}, "OPTForCausalLM"),
        ({"model_type": "bert", "architectures": ["BertModel"], **SMALL}, "BertForMaskedLM"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, "BertForSequenceClassification"),
        ({"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1}, "BartForConditionalGeneration"),
    ],
)
def test_the_gradients_are_those_of_transformers_own_model(saved, config, kind):
    import transformers

    path = saved(config)
    workload = estimate_config(path, batch=2, seq=128)
    with torch.device("meta"):
        model = getattr(transformers, kind)(transformers.AutoConfig.from_pretrained(path))
    assert {each.name: each.size_bytes for each in workload.gradients if not each.unused} == {
        name: 4 * parameter.numel() for name, parameter in model.named_parameters()
    }
    assert (workload.name, workload.batch_tokens, workload.max_grad_norm) == (kind, 256, 1.0)
    assert workload.optimizer.state_bytes == pytest.approx(2 * workload.size_bytes, rel=1e-3)


@pytest.mark.slow
def test_checkpointing_precision_and_a_described_gpu(saved):
    path = saved(LLAMA | {"num_hidden_layers": 8})
    plain, checkpointed = estimate_config(path), estimate_config(path, checkpointing=True)
    assert checkpointed.backward_s > 1.2 * plain.backward_s
    assert peak_bytes(checkpointed) < 0.4 * peak_bytes(plain)
    assert estimate_config(path, precision="bf16-weights").size_bytes == plain.size_bytes / 2
    fp32, tf32 = (estimate_config(path, precision=each) for each in ("fp32", "tf32"))
    assert fp32.forward_s > tf32.forward_s > plain.forward_s
    card = {"name": "L4", "memory_bytes": 24e9, "memory_bytes_per_s": 3e11, "flops_per_s": {"float32": 3e13}}
    assert estimate_config(path, gpu=saved(card, "l4.json"), precision="fp32").device == "L4"


@pytest.mark.slow
def test_lora_trains_only_its_adapters(saved):
    pytest.importorskip("peft")
    path = saved(LLAMA)
    workload = estimate_config(path, lora_rank=4, checkpointing=True)
    assert workload.size_bytes == 4 * 2 * 2 * (2 * 4 * 256)  # layers, projections, and each one's two factors
    assert not any(gradient.unused for gradient in workload.gradients)
    assert sum(weight.size_bytes for weight in workload.frozen) == estimate_config(path).size_bytes


@pytest.mark.slow
def test_lora_takes_targets_and_a_mixture_of_experts():
    pytest.importorskip("peft")
    mixtral = {"model_type": "mixtral", "num_key_value_heads": 4, **SMALL}
    assert estimate_config(mixtral, lora_rank=4).size_bytes == 4 * 2 * 2 * (2 * 4 * 256)
    chosen = estimate_config(LLAMA, lora_rank=4, lora_targets=["o_proj"], precision="bf16-master")
    assert chosen.size_bytes == 4 * 2 * (2 * 4 * 256)
    assert {gradient.name.split(".")[-4] for gradient in chosen.gradients} == {"o_proj"}
    with pytest.raises(ddpsim.InputError, match=r"'out', which names no module; choose from .*o_proj"):
        estimate_config(LLAMA, lora_rank=4, lora_targets=["o_proj", "out"])


T5 = {"model_type": "t5", "d_model": 64, "d_ff": 64, "num_layers": 5, "vocab_size": 500, "decoder_start_token_id": 0}
QWEN = SMALL | {"num_key_value_heads": 2, "vocab_size": 500}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def weights(config):
    return estimate_config(config, seq=16).size_bytes // 4


@pytest.mark.slow
def test_the_output_layer_is_tied_as_the_config_says():
    assert weights(T5 | {"tie_word_embeddings": False}) - weights(T5) == 500 * 64
    outer = {"model_type": "llava_onevision", "text_config": {"model_type": "qwen2", **QWEN}, "vision_config": TOWER}
    assert weights(outer | {"tie_word_embeddings": False}) - weights(outer | {"tie_word_embeddings": True}) == 500 * 256


@pytest.mark.slow
def test_the_named_class_is_estimated_or_a_note_says_otherwise():
    encoder = estimate_config(T5 | {"architectures": ["T5EncoderModel"]}, seq=16)
    assert encoder.name == "T5EncoderModel"
    assert not any("decoder" in gradient.name for gradient in encoder.gradients)
    bare = estimate_config(LLAMA | {"architectures": ["LlamaModel"]}, seq=16)
    assert "names LlamaModel. It was estimated as LlamaForCausalLM" in bare.notes[-1]


@pytest.mark.slow
def test_a_multimodal_model_is_its_language_model():
    rotary = {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
    qwen = {"model_type": "qwen2_5_vl", "vision_config": {"depth": 1}, "tie_word_embeddings": False, **QWEN, **rotary}
    assert weights(qwen) == weights({"model_type": "qwen2", **QWEN})
    quantized = {"model_type": "llava", "text_config": LLAMA | {"quantization_config": {"bits": 4}}}
    notes = " ".join(estimate_config(quantized, seq=16).notes)
    assert "quantized weights" in notes
    assert "Only the language model" in notes


DEEP = LLAMA | {"num_hidden_layers": 7}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "recipe"),
    [
        (DEEP, {"checkpointing": True}),
        (DEEP, {"checkpointing": 0.4, "precision": "bf16-master", "fused_norm": True}),
        (DEEP, {"checkpointing": "ops", "compile": True, "chunked_loss": True}),
        (DEEP | {"model_type": "gemma2", "num_key_value_heads": 2, "sliding_window": 64}, {}),
        (T5, {}),
        (T5, {"checkpointing": True}),
    ],
)
def test_repeating_a_traced_layer_gives_what_tracing_them_all_does(config, recipe):
    def figures(workload):
        activations, gradients = workload.activations, workload.gradients
        return [
            *(each for level in (*activations.forward, *activations.backward) for each in level),
            *(seconds for each in gradients for seconds in (each.ready_s, each.needed_s, each.host_ready_s)),
            *(seconds for each in workload.modules for seconds in (each.forward_s or ()) + (each.backward_s or ())),
            activations.cast_bytes,
        ]

    repeated = estimate_config(config, batch=2, seq=256, **recipe)
    with patch.object(config_estimator, "kind_of", id):  # no two layers are alike
        whole = estimate_config(config, batch=2, seq=256, **recipe)
    assert [each.name for each in repeated.gradients] == [each.name for each in whole.gradients]
    assert figures(repeated) == pytest.approx(figures(whole), rel=1e-3)
    assert repeated.compute_s == pytest.approx(whole.compute_s, rel=0.03)
    assert repeated.optimizer.state_bytes == pytest.approx(whole.optimizer.state_bytes, rel=1e-3)


@pytest.mark.slow
def test_what_each_part_of_a_recipe_buys():
    def estimated(**recipe):
        config = {"model_type": "llama", "vocab_size": 128256}
        return estimate_config(config, seq=4096, **({"precision": "bf16-master"} | recipe))

    plain, pure = estimated(), estimated(precision="bf16-weights")
    assert (plain.param_dtype, plain.size_bytes, plain.forward_s) == ("bfloat16", 2 * pure.size_bytes, pure.forward_s)
    assert plain.optimizer.state_bytes == pytest.approx(2 * plain.size_bytes)
    half, by_operator, every = (estimated(checkpointing=each) for each in (0.5, "ops", True))
    assert half.backward_s == pytest.approx((plain.backward_s + every.backward_s) / 2)
    assert plain.backward_s < by_operator.backward_s < every.backward_s
    assert peak_bytes(plain) > peak_bytes(half) > peak_bytes(by_operator) > peak_bytes(every)
    fused, compiled = estimated(fused_norm=True), estimated(compile=True)
    assert plain.forward_s > fused.forward_s > compiled.forward_s
    assert peak_bytes(plain) > peak_bytes(fused) > peak_bytes(compiled)
    chunked = estimated(chunked_loss=True)
    assert peak_bytes(plain) - peak_bytes(chunked) > 1.5 * 4 * 4096 * 128256
    assert chunked.compute_s == pytest.approx(plain.compute_s, rel=0.02)
    assert estimated(optimizer="adamw-fused").optimizer_s < plain.optimizer_s / 2
    assert (plain.clip_s > 0, estimated(max_grad_norm=None).clip_s) == (True, 0)


@pytest.mark.slow
def test_compilation_gains_more_where_more_can_fuse():
    def gain(width):
        config = LLAMA | {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 128}
        eager, compiled = (estimate_config(config, batch=16, compile=each) for each in (False, True))
        return eager.backward_s / compiled.backward_s

    assert gain(512) > 1.2 * gain(8192) > 1.2
