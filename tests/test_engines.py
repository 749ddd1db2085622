"""GGUF files and Modelfiles: as they are read back, and in llama.cpp and Ollama where those are on the path."""

import copy
import json
import re
import shutil
import subprocess

import gguf
import httpx
import numpy as np
import pytest
import torch
import transformers
from support import checkpoint_of, prose, ramp, stock
from test_chat import templated
from test_endpoint import engine
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import longctx
from longctx.export.hf import write_hf
from longctx.model.spec import geometry_of
from longctx.rope.portable import portable_factors

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not on PATH; conda-forge has a build of it"
)
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}<assistant>"
SAME_IN_OLLAMA = {
    "date": "Today: {{ strftime_now('%d %b %Y, %B, %m') }}." + TURNS,
    "spaces": 'A\u00a0b\u3000"c"\t\U000e0020\\' + TURNS,
    "system last": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[I]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}{{ m.content }}[/I]"
    "{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}",
}


def exported(tmp_path, tokenizer, format="ollama", name="out", stops=None):
    """The notes, and the GGUF's fields."""
    base = stock(hidden_size=128, vocab_size=len(tokenizer))
    base.generation_config.update(**{"eos_token_id": stops} if stops else {})
    notes = longctx.export_checkpoint(checkpoint_of(tmp_path / "ckpt", base, tokenizer), tmp_path / name, format)[
        "notes"
    ]
    fields = gguf.GGUFReader(tmp_path / name / "model.gguf" if format == "ollama" else tmp_path / name).fields
    return " ".join(notes), {key.removeprefix("tokenizer."): field.contents() for key, field in fields.items()}


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("kind", "spelled"),
    [
        ("date", "slice currentDate 8 10"),
        ("spaces", r"A\U000000a0b\U00003000"),
        ("system last", "if and $last $.System"),
    ],
)
def test_a_modelfile_keeps_dates_odd_spaces_and_the_system_messages_place(tmp_path, tokenizer, kind, spelled):
    notes, _ = exported(tmp_path, with_template(tokenizer, SAME_IN_OLLAMA[kind]))
    assert "Warning" not in notes and spelled in (tmp_path / "out/Modelfile").read_text()


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on PATH; conda-forge has a build of it")
@pytest.mark.parametrize("kind", SAME_IN_OLLAMA)
def test_ollama_builds_the_templates_own_prompt(tmp_path, tokenizer, kind):
    exported(tmp_path, tokenizer := with_template(tokenizer, SAME_IN_OLLAMA[kind]))
    turns = [{"role": role, "content": f"the {role}"} for role in ("system", "user", "assistant", "user")]
    with engine("ollama", tmp_path / "out") as url:
        for messages in (turns, turns[:2], turns[1:]):
            body = {
                "model": "tiny",
                "messages": messages,
                "stream": False,
                "truncate": False,
                "_debug_render_only": True,
            }
            theirs = httpx.post(f"{url}/api/chat", json=body, timeout=120).json()["_debug_info"]["rendered_template"]
            assert theirs == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (TURNS.replace("m.content", "m.content | trim"), "spaces around a message"),
        (TURNS.replace("m.content", "m.content.split('</think>')[-1]"), "a thought in an earlier answer"),
        (TURNS.replace("m.role }}", "m.role }}{{ loop.index }}"), "several turns"),
        ("{{ strftime_now('%H:%M') }}" + TURNS, "the date's %H %M"),
        ("{{ tools or '' }}" + TURNS, "tools"),
    ],
)
def test_a_prompt_that_ollama_cannot_build_is_named(tmp_path, tokenizer, template, named):
    assert f"differs from the chat template's on {named}" in exported(tmp_path, with_template(tokenizer, template))[0]


def test_named_chat_templates_arrive_in_every_export(tmp_path, tokenizer):
    templates = {"default": TURNS, "tool_use": "Tools. " + TURNS}
    _, fields = exported(tmp_path, with_template(tokenizer, templates))
    assert {"default": fields["chat_template"], "tool_use": fields["chat_template.tool_use"]} == templates
    write_hf(longctx.Checkpoint.open(tmp_path / "ckpt"), tmp_path / "hf", torch.float32, two_sets=False)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == templates


def test_stop_tokens_that_only_the_generation_config_states_reach_the_gguf_and_the_modelfile(tmp_path, tokenizer):
    tokenizer = with_template(tokenizer, "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}")
    tokenizer.add_tokens(roles := ["<|user|>", "<|tool|>", "<|system|>"], special_tokens=True)
    notes, fields = exported(tmp_path, tokenizer, stops=(ids := tokenizer.convert_tokens_to_ids(roles)))
    assert [fields[f"ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [tokenizer.eos_token_id, *ids[:2]]
    assert "as stop texts: <|system|>" in notes
    stops = re.findall('PARAMETER stop "(.*)"', (tmp_path / "out/Modelfile").read_text())
    assert set(stops) == {tokenizer.eos_token, *roles}


def sentencepiece_tokenizer(style):
    """As Gemma's, with runs of spaces as added tokens; as Phi-3's, whose tokens swallow spaces; or as Mistral's."""
    rules = json.loads(trained_tokenizer("sentencepiece").backend_tokenizer.to_str())
    rules["model"]["vocab"] |= {"▁▁": 340, "▁▁▁▁": 341}
    rules["model"]["merges"][:0] = [["▁", "▁"], ["▁▁", "▁▁"]]
    bpe = Tokenizer.from_str(json.dumps(rules))
    if style != "phi3":
        bpe.normalizer = normalizers.Replace(" ", "▁") if "gemma" in style else None
        bpe.pre_tokenizer = None if "gemma" in style else pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if "gemma" in style:
        bpe.add_tokens([AddedToken(run, normalized="normalized" in style) for run in ("▁▁", "▁▁▁▁")])
    bpe.add_special_tokens(["<|endoftext|>", AddedToken("<|user|>", rstrip=style == "phi3", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>", unk_token="<unk>", chat_template=TURNS)


@pytest.mark.parametrize("name", ["m.gguf", "phi-3.gguf"])
@pytest.mark.parametrize("style", ["gemma", "gemma, normalized", "phi3", "mistral"])
def test_llama_cpp_splits_code_and_chat_as_the_tokenizer_does_whatever_the_files_name(tmp_path, style, name):
    notes, fields = exported(tmp_path, tokenizer := sentencepiece_tokenizer(style), "gguf", name)
    assert bool(re.search("phi-?3", fields["general.name"], re.I)) == (style == "phi3")
    spelled = zip(fields["ggml.tokens"], fields["ggml.token_type"], strict=True)
    assert not [token for token, kind in spelled if "▁" in token and kind == gguf.TokenType.USER_DEFINED]
    assert fields["ggml.add_space_prefix"] == (style == "phi3") and ("begin it with a space" in notes) == (
        style == "mistral"
    )
    code = "the sea:\n    the ship\n      said\n  a"
    for text in (code, "<|user|>\nthe ship<|endoftext|>the sea<|user|>a") if shutil.which("llama-tokenize") else ():
        text = " " + text if (style, text) == ("mistral", code) else text
        command = ["llama-tokenize", "-m", tmp_path / name, "--stdin", "--ids", "--no-escape", "--log-disable"]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
        assert json.loads(done.stdout) == tokenizer.encode(text)


def test_the_token_that_ends_a_turn_stops_every_format(tmp_path, tokenizer):
    tokenizer, base = templated(tokenizer), stock(vocab_size=403)
    folder, shut = (
        checkpoint_of(tmp_path / "ckpt", base, tokenizer, ramp(base)),
        tokenizer.convert_tokens_to_ids("<|shut|>"),
    )
    (folder / "longctx.json").unlink()
    (folder / "generation_config.json").unlink()
    write_hf(longctx.Checkpoint.open(folder), tmp_path / "hf", torch.float32, two_sets=False)
    assert shut in transformers.GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id
    longctx.export_checkpoint(folder, tmp_path / "ollama", "ollama")
    assert gguf.GGUFReader(tmp_path / "ollama/model.gguf").fields["tokenizer.ggml.eot_token_id"].contents() == shut
    lines = (tmp_path / "ollama/Modelfile").read_text().splitlines()
    assert lines[:3] == ["FROM ./model.gguf", "PARAMETER num_ctx 128", 'PARAMETER stop "<|shut|>"']
    assert r'{{ if $last }}{{ "<|shut|>\n<|open|>assistant\n" }}' in lines[-1]


def trained_tokenizer(style):
    """Each way of splitting text that the GGUF export accepts."""
    bpe, special = Tokenizer(models.BPE(byte_fallback=style == "sentencepiece")), ["</s>", "<s>", "<unk>"]
    alphabet, byte_level = (
        pre_tokenizers.ByteLevel.alphabet(),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "llama3"),
    )
    if style == "sentencepiece":
        bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        alphabet, special = [], special + [f"<0x{byte:02X}>" for byte in range(256)]
    elif style == "llama3":
        pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])
    else:
        bpe.pre_tokenizer = byte_level
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(prose(0, 3000).splitlines(), trainer)
    rules = json.loads(bpe.to_str())
    rules["added_tokens"] = rules["added_tokens"][:3]
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(rules)), eos_token="</s>", bos_token="<s>", unk_token="<unk>"
    )


def saved_perplexity(path):
    """The tokens in a file of `llama-perplexity`, and the perplexity of each chunk's second half."""
    length, size, chunks = np.fromfile(path, np.int32, 3, offset=8)
    ids = np.fromfile(path, np.int32, chunks * length, offset=20).reshape(chunks, length)
    # A row is a scale and a minimum in fp32, and then each log-probability in 16 bits.
    rows = np.fromfile(path, np.uint16, offset=20 + ids.nbytes).reshape(-1, size + size % 2 + 4)
    scale, least = rows[:, :4].copy().view(np.float32).T
    scored = rows[np.arange(len(rows)), 4 + ids[:, length // 2 + 1 :].flatten()]
    return torch.from_numpy(ids).long(), np.exp(-(least + scale * scored).mean())


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "style"),
    [
        *(("llama", style) for style in ("digits", "gpt2", "llama3", "sentencepiece")),
        *((family, "gpt2") for family in ("mistral", "phi3", "qwen2", "qwen3", "gemma3_text")),
    ],
)
@torch.no_grad()
def test_llama_cpp_gives_the_same_perplexity_beyond_the_original_window(tmp_path, tokenizer, family, style):
    sizes = {"hidden_size": 128, "head_dim": 64, "max_position_embeddings": 64, "initializer_range": 0.1}
    sizes |= {"original_max_position_embeddings": 64} if family == "phi3" else {}
    base = stock(
        family, **sizes | ({"query_pre_attn_scalar": 32, "initializer_range": 0.2} if "gemma" in family else {})
    )
    free = family in ("llama", "mistral", "phi3")
    factors = ramp(base) if free else portable_factors(geometry_of(base.config), 6.0, 48, 1.3)
    folder = checkpoint_of(
        tmp_path / "ckpt", base, tokenizer if style == "digits" else trained_tokenizer(style), factors
    )
    tokenizer, text = longctx.Checkpoint.open(folder).tokenizer, "In 18510, " + prose(5, 900).strip()
    longctx.export_checkpoint(folder, tmp_path / "m.gguf", "gguf")
    (tmp_path / "text.txt").write_text(text)
    # Its log is written by a thread that it does not wait for, so the scores are read from the file of logits.
    command = ["llama-perplexity", "-m", tmp_path / "m.gguf", "-f", tmp_path / "text.txt", "-c", "256", "-b", "256"]
    subprocess.run(
        [*command, "-t", "1", "--chunks", "2", "--save-all-logits", tmp_path / "logits"],
        capture_output=True,
        check=True,
    )
    ids, theirs = saved_perplexity(tmp_path / "logits")
    assert ids.flatten().tolist() == tokenizer.encode(text)[:512]

    def second_half(model):
        scores = model(ids).logits[:, 128:-1].log_softmax(-1)
        scores = scores.maximum(scores.amax(-1, keepdim=True) - 16)  # the file holds none lower
        return torch.nn.functional.nll_loss(scores.mT, ids[:, 129:]).exp().item()

    assert theirs == pytest.approx(second_half(AutoModelForCausalLM.from_pretrained(folder)), rel=0.005)
    assert theirs != pytest.approx(second_half(base), rel=0.005)
