"""Random weights in each quantised layout, with the values that they stand for."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from checkpoint import Pack, Packed, Shape, deviation, draw, plain, seeded, write
from client import Json
from torch import Tensor

# Each f16 field of a GGUF block: its offset, and the multiple of the scale that centres the values.
BLOCK_FIELDS: dict[str, dict[int, float]] = {
    "q8_0": {0: 1},
    "q4_0": {0: 1},
    "q4_1": {0: 1, 2: -7.5},
    "q5_0": {0: 1},
    "q5_1": {0: 1, 2: -15.5},
    "q2_k": {80: 1, 82: 1.5},
    "q3_k": {108: 1},
    "q4_k": {0: 1, 2: 7.5},
    "q5_k": {0: 1, 2: 15.5},
    "q6_k": {208: 1},
    "iq4_nl": {0: 1},
    "iq4_xs": {0: 1},
}
DISTINCT_BLOCKS = 8192


@dataclass(frozen=True)
class Folder:
    pack: Pack = plain
    config: Json | None = None

    def values(self, name: str, size: tuple[int, ...], device: str) -> Tensor:
        return draw(name, size, device, self.pack)[1]

    def write(self, folder: Path, shape: Shape, device: str, shared: Path) -> list[str]:
        """Returns the model and the options that it needs."""
        write(folder, shape, device, self.pack, self.config, shared)
        return [str(folder)]


def fp8(strategy: str) -> Folder:
    def pack(weight: Tensor, random: torch.Generator) -> Packed:
        rows, columns = weight.shape
        tile = {"tensor": (rows, columns), "channel": (1, columns), "block": (128, 128)}[strategy]
        tiles = weight.float().view(rows // tile[0], tile[0], -1, tile[1])
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        # Scales have to differ enough that the wrong one shows.
        scales *= torch.empty_like(scales).uniform_(1, 3, generator=random)
        codes = (tiles / scales).to(torch.float8_e4m3fn)
        key = "weight_scale_inv" if strategy == "block" else "weight_scale"
        stored = scales.view(()) if strategy == "tensor" else scales[:, 0, :, 0]
        values = (codes.float() * scales).view(rows, columns)
        return {"weight": codes.view(rows, columns), key: stored}, values

    config: Json = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if strategy == "block":
        config["weight_block_size"] = [128, 128]
    if strategy == "channel":
        weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy}
        config = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }
    return Folder(pack, config)


def integers(
    weight: Tensor, random: torch.Generator, bits: int, sym: bool, groups: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, zero points, scales and values. `groups` gives the group of each column."""
    levels, values = 2**bits, weight.float()
    scales = values.new_empty(len(values), int(groups.max()) + 1).uniform_(4, 9, generator=random)
    scales = (scales * values[0].abs().max() / 4 / levels).half()
    zeros = torch.full_like(scales, levels // 2, dtype=torch.uint8)
    if not sym:
        zeros.random_(levels * 3 // 8, levels * 5 // 8 + 1, generator=random)
    step, zero = scales.float()[:, groups], zeros[:, groups]
    codes = (values / step + zero).round_().clamp_(0, levels - 1)
    return codes.byte(), zeros, scales, (codes - zero) * step


def words(codes: Tensor, bits: int) -> Tensor:
    """Packs each row into 32-bit words, from their low end."""
    packed = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
    return packed.contiguous().view(torch.int32)


def gptq(bits: int, size: int, sym: bool, desc_act: bool = False) -> Folder:
    def pack(weight: Tensor, random: torch.Generator) -> Packed:
        order = torch.arange(weight.shape[1])
        if desc_act:  # Products of the same input share their order.
            order = torch.randperm(len(order), generator=seeded("order", "cpu"))
        groups = (order // size).to(weight.device)
        codes, zeros, scales, values = integers(weight, random, bits, sym, groups)
        stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits)}
        return stored | {"scales": scales.T, "g_idx": groups.int()}, values

    config = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return Folder(pack, {"quant_method": "gptq", **config})


def awq(size: int) -> Folder:
    def interleaved(codes: Tensor) -> Tensor:
        return words(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    def pack(weight: Tensor, random: torch.Generator) -> Packed:
        groups = torch.arange(weight.shape[1], device=weight.device) // size
        codes, zeros, scales, values = integers(weight, random, 4, False, groups)
        stored = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        return stored, values

    config = {"bits": 4, "group_size": size, "version": "gemm", "zero_point": True}
    return Folder(pack, {"quant_method": "awq", **config})


@cache
def blocks(kind: str, spread: float, device: str) -> tuple[Tensor, Tensor]:
    """Random blocks and their values. `gguf` is too slow to dequantise a whole model."""
    import gguf

    code, random = gguf.GGMLQuantizationType[kind.upper()], np.random.default_rng(0)
    raw = random.integers(256, size=(DISTINCT_BLOCKS, gguf.GGML_QUANT_SIZES[code][1]), dtype="u1")
    scales = random.uniform(0.5, 1.5, len(raw)) * random.choice([-1, 1], len(raw))
    for _ in range(2):  # The first pass finds the scale that gives the spread.
        for offset, multiple in BLOCK_FIELDS[kind].items():
            raw.view(np.float16)[:, offset // 2] = scales * multiple
        values = gguf.dequantize(raw, code)
        scales *= spread / values.std()
    return torch.from_numpy(raw).to(device), torch.from_numpy(values).to(device)


@dataclass(frozen=True)
class Gguf:
    """Every matrix is of this type, the embedding and the head too."""

    kind: str

    def matrix(self, name: str, size: tuple[int, ...], device: str, stored: bool) -> Tensor:
        raw, values = blocks(self.kind, deviation(name, size[1]), device)
        grid = size[0], size[1] // values.shape[1]
        picks = torch.randint(len(raw), grid, generator=seeded(name, device), device=device)
        return (raw if stored else values)[picks].flatten(1)

    def values(self, name: str, size: tuple[int, ...], device: str) -> Tensor:
        if len(size) == 1:
            return draw(name, size, device)[1].float()
        return self.matrix(name, size, device, stored=False)

    def write(self, folder: Path, shape: Shape, device: str, shared: Path) -> list[str]:
        import gguf

        config, path = shape.config(), folder / "model.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(shape.hidden)
        writer.add_feed_forward_length(shape.intermediate)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
        for name, size in shape.modules().items():
            key = f"{names.get_name(name)}.weight"
            if len(size) == 1:
                writer.add_tensor(key, self.values(name, size, device).cpu().numpy())
                continue
            raw = self.matrix(name, size, device, stored=True)
            if name.endswith(("q_proj", "k_proj")):  # GGUF rotates neighbours, not halves.
                half = shape.hidden // shape.heads // 2
                raw = raw.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
            code = gguf.GGMLQuantizationType[self.kind.upper()]
            writer.add_tensor(key, raw.cpu().numpy(), raw_dtype=code)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return [str(path), f"--tokenizer={shared / 'tokenizer.json'}"]
