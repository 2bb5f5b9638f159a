"""Models of Transformers, PEFT and diffusers: what a step carries, its export, and `from_pretrained`."""

import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from casckpt import DamagedError, Publish, Remote, Run, Store
from casckpt._files.export.carried import Carried
from casckpt._format.contents import Contents, Ranks, Typed
from casckpt._state import plan_restore
from casckpt.integrations.transformers import from_pretrained
from tests.helpers.commands import contents_of, failure, invoke
from tests.helpers.models import adapted, assert_same, gpt2, llama, logits, randomized, tokenizer

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]
auto = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def saved(tmp_path):
    def save(*states, **options):
        with Run(tmp_path / "store", **options) as run:
            for step, state in enumerate(states, 1):
                run.save(step, state)
        return Store(tmp_path / "store")

    return save


def mixtral():
    """Its experts are one tensor in the model, and several in the files of `save_pretrained`."""
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_local_experts": 3}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, num_hidden_layers=1))


@pytest.mark.parametrize("make", [llama, gpt2, mixtral, lambda: llama(tied=False).bfloat16()])
def test_an_export_and_a_publish_load_with_the_same_logits(saved, out, tmp_path, make):
    model, words = make(), tokenizer()
    model.generation_config.max_new_tokens = 7
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "tokenizer": words}
    store = saved(state | {"noise": torch.ones(3)}, remotes=[Publish(tmp_path / "published")])
    assert "--only model" in failure("export", tmp_path / "store", 1, out, code=2)
    store.export(1, out, only="model")
    model.save_pretrained(tmp_path / "own", save_original_format=False)
    assert load_file(out / "model.safetensors").keys() == load_file(tmp_path / "own/model.safetensors").keys()
    for loaded in (auto(out), auto(tmp_path / "published"), from_pretrained(store)):
        assert type(loaded) is type(model) and loaded.generation_config.max_new_tokens == 7
        assert_same(logits(loaded), logits(model))
    for folder in (out, tmp_path / "published"):
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("w3 w9") == words.encode("w3 w9")


def test_each_step_has_the_tokenizer_of_its_time_and_a_resume_keeps_the_scripts(tmp_path):
    words, state = tokenizer(), {"model": llama()}
    changes = [
        lambda: None,
        lambda: words.add_tokens(["new"]),
        lambda: setattr(words, "chat_template", "{{ messages }}"),
        lambda: setattr(words, "pad_token", "w1"),
    ]
    with Run(tmp_path / "store") as run:
        for step, change in enumerate(changes):
            change()
            run.save(step, state | {"tokenizer": words})
            words.save_pretrained(tmp_path / f"own-{step}")
        fresh = state | {"tokenizer": (other := tokenizer())}
        assert run.resume(fresh) == 3 and fresh["tokenizer"] is other and other.pad_token is None
    for step in range(len(changes)):
        Store(tmp_path / "store").export(step, tmp_path / str(step))
        assert contents_of(tmp_path / f"own-{step}").items() <= contents_of(tmp_path / str(step)).items()


def test_a_processor_is_saved_with_its_parts_as_they_change(tmp_path, out):
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer())
    with Run(tmp_path / "store") as run:
        for step, rate in enumerate([16000, 8000]):
            processor.feature_extractor.sampling_rate = rate
            run.save(step, {"model": llama(), "processor": processor})
    Store(tmp_path / "store").export("latest", out)
    processor.save_pretrained(tmp_path / "own")
    assert contents_of(tmp_path / "own").items() <= contents_of(out).items()
    assert transformers.Wav2Vec2FeatureExtractor.from_pretrained(out).sampling_rate == 8000


def test_tokenizers_that_differ_between_ranks_do_not_bind_their_number():
    files = [Typed("object", {"tokenizer.json": bytes([rank])}, {"preprocessor": True}) for rank in range(2)]
    assert plan_restore({"tokenizer": tokenizer()}, Contents({"tokenizer": Ranks(files)})).saved_names == ["tokenizer"]


def test_a_model_that_differs_between_ranks_has_no_config_to_export():
    def module(buffer=None):
        return Typed("module", {"buffer": buffer}, {"files": {"config.json": "{}"}})

    tree = {"own": Ranks([{"net": module()}, {"net": module()}]), "owner": module(Ranks([1, 2]))}
    assert [record.path for record in Carried(Contents(tree)).models] == ["owner"]


def test_of_several_models_and_tokenizers_each_gets_its_own(saved, out, tmp_path):
    critic = torch.nn.ModuleDict({"body": gpt2(), "head": torch.nn.Linear(2, 1)})
    store = saved({"policy": (policy := llama()), "critic": critic, "words": tokenizer(), "others": tokenizer(9)})
    assert "--only words" in failure("export", tmp_path / "store", 1, out, "--only", "policy", code=2)
    store.export(1, out, only=["policy", "words"])
    store.export(1, tmp_path / "body", only=["critic.body", "!words"])
    assert_same(logits(auto(out)), logits(policy))
    assert_same(logits(auto(tmp_path / "body")), logits(critic.body))
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "body")) == 9
    assert_same(logits(from_pretrained(store, only="critic.body")), logits(critic.body))


def test_wrappers_casts_shards_and_the_torch_format(saved, out, tmp_path):
    model = llama()
    store = saved({"model": torch.nn.DataParallel(model)})
    store.export(1, out, dtype="bf16", max_shard_size="4 kB")
    store.export(1, tmp_path / "bin", only="model", format="torch")
    assert_same(logits(auto(tmp_path / "bin")), logits(model))
    assert_same(dict(auto(out).state_dict()), dict(model.bfloat16().state_dict()))
    store.export(1, tmp_path / "headless", only=["model", "!model.model.norm"])
    assert "model.norm.weight" not in load_file(tmp_path / "headless/model.safetensors")
    assert "leaves nothing out" in failure("export", tmp_path / "store", 1, out, "--only", "!model.nrom", code=3)


def test_a_config_that_cannot_be_written_costs_no_step(saved, out, tmp_path):
    model = llama()
    model.config.hook = object()
    store = saved({"model": model})
    assert store.load_into({"model": llama()}) == 1
    assert "could not be saved (TypeError" in failure("export", tmp_path / "store", 1, out, code=2)
    assert store.export(1, out, only="model.*").files == ["model.safetensors"]


@pytest.mark.parametrize(
    "record",
    [
        {"files": 1},
        {"files": {"../x": "y"}},
        {"peft": {}, "lora": {"a": 1}},
        {"inner": {"a": 1}},
        {"files": {}, "tied": [[]]},
    ],
)
def test_a_malformed_record_is_damage(saved, out, monkeypatch, record):
    monkeypatch.setattr("casckpt._state.frameworks.transformers.records", lambda *_: record)
    with pytest.raises(DamagedError):
        saved({"model": torch.nn.Linear(1, 1)}).export(1, out)
    assert not out.exists()


def test_from_pretrained_casts_places_and_reads_a_remote_or_a_trainers_files(saved, out, tmp_path):
    model = llama()
    saved({"model": model, "epoch": 1}, remotes=[Remote(tmp_path / "remote", only="model")])
    model.save_pretrained(out, max_shard_size=4000)
    Store(tmp_path / "files").save(out, 1)
    for store in (tmp_path / "remote", Store(tmp_path / "files")):
        loaded = from_pretrained(store, 1, dtype="BF16", device_map="cpu")
        assert_same(logits(loaded), logits(auto(out, dtype=torch.bfloat16)))
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    places["model.rotary_emb"] = "cpu"
    offloaded = from_pretrained(tmp_path / "remote", device_map=places, offload_folder=tmp_path / "offloaded")
    assert_same(logits(offloaded), logits(model))


def test_from_pretrained_takes_fields_of_the_config(saved):
    model = from_pretrained(saved({"model": llama()}), use_cache=False, attn_implementation="eager", dtype="bf16")
    assert (model.config.use_cache, model.config._attn_implementation, model.dtype) == (False, "eager", torch.bfloat16)


def test_a_tokenizer_is_not_written_again_for_the_arguments_of_its_last_call(tmp_path, monkeypatch):
    words = tokenizer()
    with Run(tmp_path) as run:
        run.save(1, {"tokenizer": words})
        words("w1 w2", truncation=True, max_length=1)
        monkeypatch.setattr(type(words), "save_pretrained", lambda *_: pytest.fail("that stalls the save"))
        run.save(2, {"tokenizer": words})


def test_from_pretrained_takes_an_infinite_number_in_a_config(saved):
    model = llama()
    model.config.limits = [0.0, float("inf")]
    assert from_pretrained(saved({"model": model})).config.limits == model.config.limits


def test_from_pretrained_refuses_an_overflow_damage_and_missing_weights(saved, tmp_path):
    model, headless = llama(), llama(tied=False)
    model.model.norm.weight.data[0] = 1e6
    headless.lm_head = torch.nn.Identity()
    store = saved({"model": model}, {"model": headless}, {"model": model.state_dict()})
    with pytest.raises(ValueError, match="past the range of float16"):
        from_pretrained(store, 1, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        from_pretrained(store, 2)
    with pytest.raises(ValueError, match="has no config"):
        from_pretrained(store, 3)
    for pack in (tmp_path / "store").glob("packs/*/*"):
        pack.write_bytes(bytes(100) + pack.read_bytes()[100:])
    with pytest.raises(DamagedError):
        from_pretrained(tmp_path / "store", 1)


def test_from_pretrained_runs_no_code_that_the_store_names(out, tmp_path):
    (model := llama()).save_pretrained(out)
    (out / "modeling_own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config, store = json.loads((out / "config.json").read_text()), Store(tmp_path / "store")
    config |= {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}, "attn_implementation": "someone/kernel"}
    for step, name in enumerate(["LlamaForCausalLM", "Own", "Trainer", "pipeline"]):
        (out / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        store.save(out, step)
        if step:
            with pytest.raises(ValueError, match="no code is run"):
                from_pretrained(store)
    assert_same(logits(from_pretrained(store, 0)), logits(model))
    assert not (tmp_path / "ran").exists()


def lora(base=llama, **options):
    options = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options
    return randomized(peft.get_peft_model(base(), peft.LoraConfig(**options)))


def in_place():
    (model := llama()).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return randomized(model)


def second_adapter():
    (model := lora()).add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj"]))
    model.set_adapter("other")
    return randomized(model)


LORAS = {
    "plain": lora,
    "scaled": lambda: lora(use_rslora=True, rank_pattern={"q_proj": 4}, alpha_pattern={"down_proj": 1}),
    "bf16": lambda: lora(lambda: llama().bfloat16()),
    "embedding": lambda: lora(lambda: llama(tied=False), target_modules=["embed_tokens", "lm_head"]),
    "own head": lambda: lora(modules_to_save=["lm_head"]),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "transposed": lambda: lora(gpt2, target_modules=["c_proj"], fan_in_fan_out=True, lora_bias=True),
    "dora": lambda: lora(use_dora=True),
    "transposed dora": lambda: adapted("dora"),
    "second": second_adapter,
}


@pytest.mark.parametrize("make", [*LORAS.values(), in_place], ids=[*LORAS, "in place"])
def test_an_adapter_goes_beside_its_base_model_or_is_merged_as_peft_merges_it(saved, out, tmp_path, make):
    store = saved({"model": (model := make())})
    store.export(1, out, only="model")
    assert_same(logits(from_pretrained(store)), logits(model))
    # Transformers holds an adapter in the type of the model, and PEFT in float32.
    torch.testing.assert_close(logits(auto(out)), logits(model), rtol=0, atol=0.02 if model.dtype.itemsize < 4 else 0)
    if make is in_place:  # Transformers cannot merge.
        return
    merged, own, expected = tmp_path / "merged", tmp_path / "own", model.merge_and_unload()
    invoke("export", tmp_path / "store", 1, merged, "--only", "model", "--merge-lora")
    expected.save_pretrained(own)
    assert sorted(os.listdir(merged)) == sorted(os.listdir(own))
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (merged, own)))
    assert transformers.AutoConfig.from_pretrained(merged).tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("kind", ["ia3", "prompt"])
def test_other_adapters_load_but_are_not_merged(saved, out, tmp_path, kind):
    store = saved({"model": (model := adapted(kind))})
    assert_same(logits(from_pretrained(store)), logits(model))
    assert "merges only LoRA" in failure("export", tmp_path / "store", 1, out, "--merge-lora", code=2)


def test_merged_steps_are_averaged_however_far_apart_their_factors_are(saved, out):
    models = [randomized(lora(), seed) for seed in (1, 2)]
    saved(*({"model": model} for model in models)).export(1, out, merge_lora=True, average=2, weights=[3, 1])
    one, other = (model.merge_and_unload().state_dict() for model in models)
    torch.testing.assert_close(dict(auto(out).state_dict()), {k: (3 * one[k] + other[k]) / 4 for k in one})


def test_adapters_of_different_scales_are_averaged_only_merged(saved, out):
    store = saved(*({"model": lora(lora_alpha=alpha)} for alpha in (4, 32)))
    for kind in ("safetensors", "peft"):
        with pytest.raises(ValueError, match="differ in lora_alpha"):
            store.export(1, out, average=2, format=kind)
    store.export(1, out, average=2, merge_lora=True)


def test_an_adapter_that_changed_its_base_does_not_name_the_original(saved, out, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    saved({"model": lora(lambda: auto(tmp_path / "base"), init_lora_weights="pissa")}).export(1, out)
    assert peft.PeftConfig.from_pretrained(out).base_model_name_or_path is None


@pytest.mark.parametrize("fields", [{"peft_type": "SHADOW"}, {"peft_type": "XLORA"}, {"megatron_config": {"a": 1}}])
def test_from_pretrained_builds_no_adapter_that_loads_what_the_store_names(saved, monkeypatch, fields):
    config = (model := lora()).peft_config["default"]
    monkeypatch.setattr(config, "to_dict", (config.to_dict() | fields).copy)
    with pytest.raises(ValueError, match="no code is run"):
        from_pretrained(saved({"model": model}))


def unloaded():
    (model := lora()).merge_and_unload()
    return model


def already_merged():
    (model := lora()).merge_adapter()
    return model


def named_like_a_layer():
    (model := lora()).add_adapter("mlp", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    return model


def p_tuned():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    return peft.get_peft_model(llama(), config)


@pytest.mark.parametrize(
    ("make", "options", "said"),
    [
        (llama, ["--merge-lora"], "no adapter to merge"),
        (lambda: lora().state_dict(), ["--merge-lora"], "no PEFT model here"),
        (lora, ["--merge-lora", "--format", "peft"], "drop --format peft"),
        (lambda: lora(target_modules=["lm_head"]), ["--merge-lora"], "tied to another weight"),
        (lambda: lora(alora_invocation_tokens=[1]), ["--merge-lora"], "merges only LoRA"),
        (lambda: lora(trainable_token_indices=[1]), ["--merge-lora"], "merges only LoRA"),
        (already_merged, ["--merge-lora"], "active and unmerged"),
        (unloaded, [], "active and unmerged"),
        (lora, ["--only", "!*.default"], "was left out"),
        (already_merged, [], "active and unmerged"),
        (named_like_a_layer, [], "adapter 'mlp'"),
        (named_like_a_layer, ["--merge-lora"], "adapter 'mlp'"),
        (p_tuned, [], "does not know the kind of adapter"),
        (p_tuned, ["--format", "peft"], "does not know the kind of adapter"),
    ],
)
def test_what_would_come_out_wrong_is_refused(saved, out, tmp_path, make, options, said):
    saved({"model": make()})
    assert said in failure("export", tmp_path / "store", 1, out, "--only", "model", *options, code=2)
    assert not out.exists()


def test_a_merged_model_is_not_left_under_its_old_adapter(saved, out):
    (store := saved({"model": lora()})).export(1, out)
    with pytest.raises(ValueError, match=r"has adapter_config\.json"):
        store.export(1, out, merge_lora=True, overwrite=True)


@pytest.mark.slow
def test_diffusers_loads_an_export_and_one_with_a_merged_adapter(saved, out, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DConditionModel(**blocks, norm_num_groups=2, cross_attention_dim=8, attention_head_dim=2)
    inputs = torch.randn(1, 4, 4, 4), 3, torch.randn(1, 2, 8)
    with Run(tmp_path / "store") as run:
        run.save(1, {"model": unet.eval(), "tokenizer": tokenizer()})
        plain = unet(*inputs).sample
        unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "conv1"]))
        run.save(2, {"model": randomized(unet)})
    store = Store(tmp_path / "store")
    assert store.export(1, out).files == ["diffusion_pytorch_model.safetensors", "config.json"]
    torch.testing.assert_close(type(unet).from_pretrained(out)(*inputs).sample, plain)
    assert "--merge-lora" in failure("export", tmp_path / "store", 2, tmp_path / "merged", code=2)
    store.export(2, tmp_path / "merged", merge_lora=True)
    merged = type(unet).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(*inputs).sample, unet(*inputs).sample, rtol=0, atol=1e-4)
