//! One file for each family: its config in, its ops out. Defaults are transformers'.

mod bert;
mod bloom;
mod deepseek_v3;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;

use super::Family;

pub const FAMILIES: [Family; 19] = [
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
    bloom::FAMILY,
    deepseek_v3::FAMILY,
    gemma::SECOND,
    gemma::THIRD,
    gemma4::FAMILY,
    gpt2::FAMILY,
    gpt_oss::FAMILY,
    llama::FAMILY,
    mistral::DENSE,
    mistral::MIXTURE,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::DENSE,
    qwen3::MIXTURE,
    qwen3_5::DENSE,
    qwen3_5::MIXTURE,
];
