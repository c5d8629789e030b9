"""The networks that the benchmarks export. Each comes with its example inputs."""

import torch
from torch import nn

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
TOKENS = 32


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            layer(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attention = (query @ key.transpose(2, 3) / 8).softmax(-1)
        x = self.norms[0](x + self.mix((attention @ value).transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.feed(x))


def encoder(layers: int = 12, width: int = 768, words: int = 30522) -> Example:
    """A transformer with seeded weights; of BERT-base's size by default."""
    torch.manual_seed(0)
    blocks = (Block(width, max(width // 64, 1)) for _ in range(layers))
    model = nn.Sequential(nn.Embedding(words, width), *blocks)
    return model.eval(), (torch.randint(words, (1, TOKENS)),)


def tiny() -> Example:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval(), (
        torch.ones(1, 16),
    )


def linear_stack(layers: int) -> Example:
    """Layers of 67 MB each. An input of rank 3 makes the exporters fold a transpose into each."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(layers)))
    return model.eval(), (torch.randn(1, 2, 4096),)


class FirstOutput(nn.Module):
    """Gives a hub model positional inputs and a single output."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names
        self.options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=False)), **self.options)[0]


def hub_network(name: str, layers: int | None = None, **options: object) -> nn.Module:
    """With `layers`, each of its stacks is cut to that many."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    if layers and hasattr(config, "depths"):
        config.depths = [min(depth, layers) for depth in config.depths]
    elif layers:
        for count in ("num_hidden_layers", "encoder_layers", "decoder_layers"):
            if hasattr(config, count):
                setattr(config, count, min(getattr(config, count), layers))
    options = {"dtype": torch.float32} | options
    torch.manual_seed(0)  # for the weights that the checkpoint lacks
    network = transformers.AutoModel.from_pretrained(name, config=config, **options)
    # The weights are memory-mapped. Read now, their pages do not count toward an export's peak.
    for weight in network.state_dict().values():
        weight.sum()
    return network


def hub_inputs(network: nn.Module, rows: int, length: int) -> dict[str, torch.Tensor]:
    config, main, dtype = network.config, network.main_input_name, network.dtype
    torch.manual_seed(0)
    if main == "input_ids":
        tokens = torch.randint(config.vocab_size, (rows, length))
        inputs = {main: tokens, "attention_mask": torch.ones_like(tokens)}
    elif main == "pixel_values":
        side = getattr(config, "image_size", 224)
        inputs = {main: torch.randn(rows, 3, side, side, dtype=dtype)}
    elif main == "input_features":
        frames = 2 * config.max_source_positions
        inputs = {main: torch.randn(rows, config.num_mel_bins, frames, dtype=dtype)}
    else:
        inputs = {main: torch.randn(rows, 16000, dtype=dtype)}
    if getattr(config, "is_encoder_decoder", False) and main != "pixel_values":
        inputs["decoder_input_ids"] = torch.randint(config.vocab_size, (rows, length))
        inputs["decoder_attention_mask"] = torch.ones(rows, length, dtype=torch.int64)
    return inputs


def from_hub(name: str, dtype: torch.dtype = torch.float32) -> Example:
    network = hub_network(name, attn_implementation="eager", dtype=dtype)
    inputs = hub_inputs(network, 1, TOKENS)
    return FirstOutput(network, list(inputs)).eval(), tuple(inputs.values())


def load(name: str) -> Example:
    built_in = {"encoder": encoder, "tiny": tiny}
    return built_in[name]() if name in built_in else from_hub(name)
