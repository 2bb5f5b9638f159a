"""Follows docs/serving.md with a tiny model. With SERVING_MODEL set to a name on the Hub, it uses that one."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.commands import invoke
from tests.helpers.models import assert_same, llama, logits, tokenizer

PAGE = Path(__file__).parents[2] / "docs" / "serving.md"


@pytest.mark.slow
def test_the_page(tmp_path, monkeypatch):
    def stop(command):
        assert command == ["echo", "Now serving", "3", str(tmp_path / "live")]
        raise SystemExit(0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("casckpt._store.history.exporting._run", stop)
    for part in (llama(), tokenizer(64)):
        part.save_pretrained("tiny")
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if language == "sh":
            for line in code.splitlines():
                invoke(*shlex.split(line)[1:])
        elif "import vllm" not in code:
            exec(re.sub(r'(?<=name = ")[^"]+', os.environ.get("SERVING_MODEL", "tiny"), code), names)

    load = AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        torch.testing.assert_close(logits(load("merged")), logits(names["adapted"]), rtol=0, atol=1e-3)
        assert not torch.equal(logits(load("soup")), logits(names["model"]))
        expected = {name: value.bfloat16() for name, value in names["model"].state_dict().items()}
    for model in (load("my-model"), load("live"), names["served"]):
        assert_same(dict(model.state_dict()), expected)
    assert_same(names["classifier"].model.norm.weight.data, expected["model.norm.weight"])
    assert AutoTokenizer.from_pretrained("live").get_vocab() == names["tokenizer"].get_vocab()
