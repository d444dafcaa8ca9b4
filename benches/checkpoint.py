"""Writes a Llama with random bf16 weights as a folder in transformers' layout."""

import argparse
import json
import string
import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path

import torch
from client import Json
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

# A module's stored tensors, and the matrix that they stand for.
Packed = tuple[dict[str, Tensor], Tensor]
Pack = Callable[[Tensor, torch.Generator], Packed]

# Scores and logits then deviate by 2 to 3, so that a few keys and a few tokens stand out.
GAINS = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 1.5, "lm_head": 3.0}
TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int32: "I32",
}


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int

    def config(self) -> Json:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "tie_word_embeddings": False,
        }

    def modules(self) -> dict[str, tuple[int, ...]]:
        hidden, keys = self.hidden, self.hidden // self.heads * self.kv_heads
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate, hidden),
            "mlp.up_proj": (self.intermediate, hidden),
            "mlp.down_proj": (hidden, self.intermediate),
        }
        return {
            "model.embed_tokens": (self.vocabulary, hidden),
            "lm_head": (self.vocabulary, hidden),
            "model.norm": (hidden,),
            **{f"model.layers.{i}.{k}": v for i in range(self.layers) for k, v in layer.items()},
        }


SHAPES = {
    "llama-3-8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "tiny": Shape(2, 256, 512, 4, 2, 1024),
}


def plain(weight: Tensor, _: torch.Generator) -> Packed:
    return {"weight": weight}, weight


def seeded(name: str, device: str | torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def deviation(name: str, columns: int) -> float:
    return 1.0 if "embed" in name else float(GAINS.get(name.split(".")[-1], 1) * columns**-0.5)


def draw(name: str, size: tuple[int, ...], device: str, pack: Pack = plain) -> Packed:
    """The same weights in every call, so that nobody has to keep them."""
    random = seeded(name, device)
    weight = torch.empty(size, dtype=torch.bfloat16, device=device)
    if len(size) == 1:
        return plain(weight.uniform_(0.5, 1.5, generator=random), random)
    weight.normal_(0, deviation(name, size[1]), generator=random)
    return (pack if name.endswith("_proj") else plain)(weight, random)


def write_tokenizer(path: Path, size: int) -> None:
    """Orihon cuts the head to the tokenizer, so this one is whole. Like Llama 3's, it has about
    two merges for each token, which take their time to load."""
    spellings = chain.from_iterable(product(string.ascii_lowercase, repeat=n) for n in (2, 3, 4))
    words = ["".join(letters) for letters in islice(spellings, size - 256)]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + words
    merges = [(word[:cut], word[cut:]) for word in words for cut in {1, len(word) - 1}]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(path))


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    """Plain writes release the interpreter's lock, so shards are written side by side."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": TYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            # Small pieces reuse their memory, which spares the page faults.
            for piece in tensor.contiguous().view(-1).view(torch.uint8).split(16 << 20):
                file.write(piece.cpu().numpy().data)


def write(
    folder: Path,
    shape: Shape,
    device: str,
    pack: Pack = plain,
    quantization: Json | None = None,
    shared: Path | None = None,
    in_f16: bool = False,
) -> None:
    """All but the layers is linked to the checkpoint `shared`, if there is one."""
    folder.mkdir(parents=True, exist_ok=True)
    modules = shape.modules()
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in modules}

    def shard(file: str) -> dict[str, str]:
        names = [name for name in modules if files[name] == file]
        if shared and "layers" not in file:
            (folder / file).symlink_to(shared / file)
            return {f"{name}.weight": file for name in names}
        tensors = {
            f"{name}.{part}": tensor.half() if in_f16 else tensor
            for name in names
            for part, tensor in draw(name, modules[name], device, pack)[0].items()
        }
        write_shard(folder / file, tensors)
        return dict.fromkeys(tensors, file)

    # Checkpoints that share are written several at once, and packing takes much memory.
    with ThreadPoolExecutor(2 if shared else 12) as pool:
        shards = pool.map(shard, dict.fromkeys(files.values()))
        if shared:
            (folder / "tokenizer.json").symlink_to(shared / "tokenizer.json")
        else:
            write_tokenizer(folder / "tokenizer.json", shape.vocabulary)
        places = {name: file for names in shards for name, file in names.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = shape.config() | ({"quantization_config": quantization} if quantization else {})
    # It comes last, and so marks a checkpoint as whole.
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--device", default="cuda", help="where the weights are drawn")
    parser.add_argument("--f16", action="store_true", help="in place of bf16")
    args = parser.parse_args()
    write(args.folder, SHAPES[args.shape], args.device, in_f16=args.f16)


if __name__ == "__main__":
    main()
