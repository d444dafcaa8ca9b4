//! Continues several prompts in one batch: `generate FOLDER PROMPT...`

mod llama;

use std::error::Error;
use std::path::Path;

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use llama::{BLOCK_SIZE, Config, Llama, Step};
use orihon_candle::{Batch, Pool};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const NEW_TOKENS: usize = 40;
const CACHE_BYTES: usize = 1 << 30;

struct Sequence {
    tokens: Vec<u32>,
    /// How many of them are in the cache.
    stored: usize,
    blocks: Vec<u32>,
}

/// Greedily. Gives each answer's tokens, up to the one that ends it.
fn generate(
    folder: &Path,
    prompts: &[Vec<u32>],
    new_tokens: usize,
    device: &Device,
) -> Result<Vec<Vec<u32>>> {
    let read = |name| {
        std::fs::read(folder.join(name))
            .map_err(|cause| format!("{}: {cause}", folder.join(name).display()))
    };
    let config: Config = serde_json::from_slice(&read("config.json")?)?;
    let weights =
        VarBuilder::from_buffered_safetensors(read("model.safetensors")?, DType::F32, device)?;
    let pool = Pool::new(if device.is_cuda() { "cuda" } else { "cpu" }.parse()?, CACHE_BYTES)?;
    let mut model = Llama::new(&config, weights, &pool)?;

    let start =
        |prompt: &Vec<u32>| Sequence { tokens: prompt.clone(), stored: 0, blocks: Vec::new() };
    let (mut sequences, mut free_blocks) = (Vec::from_iter(prompts.iter().map(start)), 0..);
    for _ in 0..new_tokens {
        let (mut tokens, mut positions, mut slots, mut last_rows) =
            (vec![], vec![], vec![], vec![]);
        for own in &mut sequences {
            own.blocks.extend(
                free_blocks.by_ref().take(own.tokens.len().div_ceil(BLOCK_SIZE) - own.blocks.len()),
            );
            for at in own.stored..own.tokens.len() {
                tokens.push(own.tokens[at]);
                positions.push(at as f32);
                slots.push(
                    (own.blocks[at / BLOCK_SIZE] as usize * BLOCK_SIZE + at % BLOCK_SIZE) as i64,
                );
            }
            last_rows.push(tokens.len() as u32 - 1);
        }
        let tables = sequences
            .iter()
            .map(|own| (own.tokens.len() - own.stored, own.tokens.len(), &own.blocks));
        let step =
            Step { tokens, positions, slots, batch: Batch::paged(BLOCK_SIZE, tables), last_rows };
        for (own, token) in sequences.iter_mut().zip(model.next_tokens(&step, device)?) {
            own.stored = own.tokens.len();
            own.tokens.push(token);
        }
    }
    eprintln!("The caches took {} KiB.", pool.statistics().committed_bytes() >> 10);
    let answers = sequences
        .iter()
        .zip(prompts)
        .map(|(own, prompt)| own.tokens[prompt.len()..].iter().copied());
    Ok(answers
        .map(|answer| answer.take_while(|token| *token != config.eos_token_id).collect())
        .collect())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let Some((folder, texts)) = arguments.split_first().filter(|(_, texts)| !texts.is_empty())
    else {
        return Err("usage: generate FOLDER PROMPT...".into());
    };
    let file = Path::new(folder).join("tokenizer.json");
    let tokenizer =
        Tokenizer::from_file(&file).map_err(|cause| format!("{}: {cause}", file.display()))?;
    let encode = |text: &String| Ok(tokenizer.encode(text.as_str(), true)?.get_ids().to_vec());
    let prompts = texts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    if prompts.iter().any(Vec::is_empty) {
        return Err("a prompt is empty".into());
    }
    let answers = generate(folder.as_ref(), &prompts, NEW_TOKENS, &Device::cuda_if_available(0)?)?;
    for (text, answer) in texts.iter().zip(answers) {
        println!("{text}{}\n", tokenizer.decode(&answer, true)?);
    }
    Ok(())
}

#[test]
fn it_gives_the_tokens_of_transformers() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/mistral");
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let [prompts, answers] = ["prompt_ids", "output_ids"].map(|field| {
        let cases = expected["cases"].as_array().unwrap().iter();
        Vec::<Vec<u32>>::from_iter(
            cases.map(|case| serde_json::from_value(case[field].clone()).unwrap()),
        )
    });
    let device = Device::cuda_if_available(0).unwrap();
    assert_eq!(generate(&folder, &prompts, answers[0].len(), &device).unwrap(), answers);
}
