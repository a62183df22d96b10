"""The transformers that networks.py times, with random weights. BERT and ViT need the transformers package."""

import copy

import torch
from torch import nn
from torch.nn import functional

import autotune

GROUP = 128  # of four-bit weights


class Block(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int, room: int) -> None:
        super().__init__()
        self.d = d = width // heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v = (nn.Linear(width, count * d, False) for count in (heads, kv_heads, kv_heads))
        self.o = nn.Linear(width, width, False)
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)
        self.register_buffer("keys", torch.randn(1, kv_heads, room, d))
        self.register_buffer("values", torch.randn(1, kv_heads, room, d))

    def forward(self, x, cos, sin, positions, mask):
        h = self.norm1(x)
        q, k, v = (layer(h).unflatten(-1, (-1, self.d)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat((-t[..., self.d // 2 :], t[..., : self.d // 2]), -1) * sin for t in (q, k))
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        if mask is None:
            h = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            h = functional.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    """Llama 3.2 1B's sizes. One token reads the cache; several fill it from its start."""

    def __init__(self, room=1024, layers=16, width=2048, heads=32, kv_heads=8, hidden=8192, words=128256) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, False)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, hidden, room) for _ in range(layers))
        self.norm, d = nn.RMSNorm(width, 1e-5), width // heads
        angles = torch.outer(torch.arange(room), 5e5 ** -(torch.arange(0, d, 2) / d)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("slots", torch.arange(room))

    def forward(self, tokens, positions):
        x, cos, sin = self.embedding(tokens), self.cos[positions], self.sin[positions]
        mask = (self.slots <= positions[:, None])[None, None] if tokens.shape[1] == 1 else None
        for block in self.blocks:
            x = block(x, cos, sin, positions, mask)
        return self.head(self.norm(x[:, -1]))


class First(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def bert(batch: int):
    import transformers

    mask = torch.arange(128) < torch.linspace(120, 64, batch)[:, None]
    model = transformers.BertModel(transformers.BertConfig(), False)
    return First(model), (torch.randint(30000, (batch, 128)), mask.long())


def vit(batch: int):
    import transformers

    # Under tracing it makes a mask that hides nothing, which sends PyTorch to its slowest attention.
    transformers.models.vit.modeling_vit.create_bidirectional_mask = lambda *_, **__: None
    return First(transformers.ViTModel(transformers.ViTConfig(), False)), (torch.randn(batch, 3, 224, 224),)


def llama(positions: range):
    model = Llama()
    return model, (torch.randint(model.head.out_features, (1, len(positions))), torch.tensor(positions))


# How each is made, with its inputs, in float32, and the type that it is served in.
MODELS = {
    "bert_b8": (lambda: bert(8), torch.float16),
    "bert_b1": (lambda: bert(1), torch.float16),
    "vit_b8": (lambda: vit(8), torch.float16),
    "llama_token": (lambda: llama(range(1000, 1001)), torch.bfloat16),
    "llama_prompt": (lambda: llama(range(1024)), torch.bfloat16),
    "llama_token_4bit": (lambda: llama(range(1000, 1001)), torch.bfloat16),
}


class TinyGemm(nn.Module):
    """PyTorch's own four-bit layer, which computes (code - 8) * scale + shift."""

    def __init__(self, codes, scales) -> None:
        super().__init__()
        pairs, factors = codes[:, ::2] << 4 | codes[:, 1::2], torch.stack([scales, torch.zeros_like(scales)], -1)
        self.register_buffer("codes", torch._convert_weight_to_int4pack(pairs, 8))
        self.register_buffer("factors", factors.transpose(0, 1).bfloat16().contiguous())

    def forward(self, x):
        y = torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, GROUP, self.factors)
        return y.unflatten(0, x.shape[:-1])


def in_four_bits(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Rounds its linear layers' weights in place. Returns copies that hold them as codes: PyTorch's, and ours."""
    theirs, ours = copy.deepcopy(model), copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            groups = layer.weight.unflatten(1, (-1, GROUP))
            scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16().float()
            steps = (groups / scales).round().clamp(-8, 7)
            groups.copy_(steps * scales)
            codes, scales = (steps + 8).flatten(1).to(torch.uint8), scales[..., 0]
            theirs.set_submodule(name, TinyGemm(codes, scales))
            ours.set_submodule(name, autotune.QuantizedLinear(autotune.quantized(codes, scales, 8, "uint4")))
    return theirs, ours
