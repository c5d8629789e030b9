"""Networks from transformers, at tiny widths and with random weights."""

import pytest
import torch

from support import hosts
from support.programs import Function, like_stock, needs_replay, sample

pytestmark = [needs_replay, hosts.needs("transformers", "it has the architectures")]

TEXT = (
    *(
        "bert",
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma",
        "gemma2",
        "phi",
        "phi3",
        "olmo2",
        "gpt2",
    ),
    *("gpt_neox", "gptj", "opt", "bloom", "falcon", "mixtral", "roberta", "distilbert"),
    *("albert", "electra", "deberta-v2", "mpnet", "modernbert"),
)
PAIRS = ("t5", "bart")
IMAGES = ("vit", "dinov2", "swin", "convnext", "resnet", "mobilenet_v2")
# Each configuration takes those that it has.
TINY = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "embedding_size", "hidden_dim"], 32),
    **dict.fromkeys(["ffn_dim", "word_embed_proj_dim", "d_ff", "image_size"], 32),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_decoder_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim"], 8),
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "pad_token_id": 0,
    "use_cache": False,
}
STAGES = {"depths": [3, 3], "hidden_sizes": [16, 32], "num_stages": 2}
OWN = {
    "swin": {"depths": [2, 2], "num_heads": [2, 2], "embed_dim": 8, "window_size": 2},
    "convnext": STAGES,
    "resnet": STAGES,
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mixtral": {"num_local_experts": 2},
}


def network(name):
    import transformers

    defaults = transformers.AutoConfig.for_model(name)
    options = {
        defaults.attribute_map.get(key, key): value
        for key, value in TINY.items()
        if hasattr(defaults, key) and not isinstance(getattr(type(defaults), key, None), property)
    }
    config = transformers.AutoConfig.for_model(name, **(options | OWN.get(name, {})))
    return transformers.AutoModel.from_config(config).eval()


CASES = [(name, kind) for name in (*TEXT, *PAIRS, *IMAGES) for kind in ("static", "dynamic")]


@pytest.mark.parametrize(("name", "kind"), sample(CASES, 1))
def test_an_architecture_gives_stocks_programs(name, kind):
    tokens, auto = torch.arange(14).reshape(2, 7), torch.export.Dim.AUTO
    if name in IMAGES:
        inputs, axes = {"pixel_values": torch.ones(2, 3, 32, 32)}, {0: auto}
    else:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        inputs |= {"decoder_input_ids": tokens[:, :5].clone()} if name in PAIRS else {}
        axes = {0: auto, 1: auto}
    model = Function(lambda m, named: m.net(**named)[0], net=network(name))
    shapes = ((dict.fromkeys(inputs, axes),),) if kind == "dynamic" else None
    table = dict if name == "gpt2" else None  # with the default one, stock fails on a view
    outcome = like_stock(model, (inputs,), dynamic_shapes=shapes, table=table)
    print(outcome.replayed, outcome.left)
    assert outcome.replayed > 50
