"""Small real models, and comparisons of their states."""

import torch


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def gpt2(seed=0):
    """Its output layer is tied to its embedding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval()


def adapted(kind="lora", seed=1):
    """The same base model whatever the seed, with an adapter that does something."""
    import peft

    lora = {"r": 2, "lora_alpha": 24, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    config = {
        "lora": lambda: peft.LoraConfig(**lora),
        "dora": lambda: peft.LoraConfig(**lora, use_dora=True, bias="all", modules_to_save=["ln_f"]),
        "ia3": lambda: peft.IA3Config(target_modules=["c_attn"], feedforward_modules=[], fan_in_fan_out=True),
        "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }[kind]()
    model = peft.get_peft_model(gpt2(), config).eval()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return model


def logits(model):
    return model.eval()(input_ids=torch.arange(4)[None]).logits


def training(seed, width=8):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])}


def advance(state, steps):
    for step in steps:
        batch = torch.randn(4, state["model"][0].in_features, generator=torch.Generator().manual_seed(step))
        state["model"](batch)[:, ::2].sin().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def llama(seed=0, tied=True, **sizes):
    """Its own names start with `model.`, which must not be mistaken for a prefix to drop."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1} | sizes
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=tied)).eval()


def randomized(model, seed=1):
    """Moves the trainable parameters, as an adapter starts by changing nothing."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tokenizer(words=600):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{number}": number for number in range(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend)
