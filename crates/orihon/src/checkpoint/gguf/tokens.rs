//! The vocabulary in a file's metadata, and the tokens that have a role.

use super::metadata::{Metadata, Texts};
use crate::checkpoint::{Document, Json, SpecialTokens};
use crate::{Error, Result};

const MODEL: &str = "tokenizer.ggml.model";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const REMEDY: &str = "pass the model's tokenizer.json with --tokenizer";

/// Each role's name in transformers and in the file, and its id in SentencePiece by default.
const ROLES: [(&str, &str, Option<u32>); 6] = [
    ("bos_token", "bos", Some(1)),
    ("eos_token", "eos", Some(2)),
    ("unk_token", "unknown", Some(0)),
    ("sep_token", "seperator", None),
    ("pad_token", "padding", None),
    ("mask_token", "mask", None),
];
/// The converter keeps only one of a config's stop tokens. These are the ones that it drops.
#[rustfmt::skip]
const ENDS_OF_TEXT: [&str; 11] = [
    "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<|tool_response>",
];

/// A vocabulary with no tokenizer.json: a token's id is its place.
pub struct TokenList<'a> {
    pub tokens: Vec<(&'a str, TokenKind)>,
    pub method: Method<'a>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unknown: Option<u32>,
    pub separator: Option<u32>,
    fields: &'a Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Learned,
    Control,
    /// Matched whole, as plain text.
    Added,
    Byte,
    /// Only fills the embedding.
    Padding,
}

pub enum Method<'a> {
    /// Each merge is two tokens with a space between them.
    BytePairs {
        merges: &'a Texts,
    },
    SentencePiece {
        scores: Vec<f64>,
    },
    /// Gemma 4's: SentencePiece's spelling, with merges as for byte pairs.
    MarkedPairs {
        merges: &'a Texts,
    },
    WordPieces,
    Unigram {
        scores: Vec<f64>,
        /// SentencePiece's normaliser, compiled.
        character_map: Vec<u8>,
    },
}

impl<'a> TokenList<'a> {
    pub(super) fn read(metadata: &'a Metadata) -> Result<Self> {
        let fields = &metadata.fields;
        let lacks = |key| fields.fault(key, format!("is missing; {REMEDY}"));
        let model: String = fields.get(MODEL)?.ok_or_else(|| lacks(MODEL))?;
        if !matches!(&*model, "gpt2" | "llama" | "gemma4" | "bert" | "t5") {
            let problem = format!("is {model}, not gpt2, llama, gemma4, bert or t5; {REMEDY}");
            return Err(fields.fault(MODEL, problem));
        }
        let texts = metadata.texts(TOKENS)?.ok_or_else(|| lacks(TOKENS))?;
        let count = texts.iter().len();
        let for_each_token = |key| match metadata.numbers(key)?.ok_or_else(|| lacks(key))? {
            numbers if numbers.len() == count => Ok(numbers),
            other => {
                Err(fields.fault(key, format!("has {} items for {count} tokens", other.len())))
            }
        };
        let tokens = texts.iter().zip(for_each_token(KINDS)?).enumerate().map(|(id, (text, n))| {
            let unknown = || fields.fault(KINDS, format!("gives token {id} the unknown type {n}"));
            Ok((text, kind(id, text, n).ok_or_else(unknown)?))
        });
        let tokens = tokens.collect::<Result<_>>()?;
        let merges = || metadata.texts(MERGES)?.ok_or_else(|| lacks(MERGES));
        let method = match &*model {
            "gpt2" => Method::BytePairs { merges: merges()? },
            "gemma4" => Method::MarkedPairs { merges: merges()? },
            "llama" => Method::SentencePiece { scores: for_each_token(SCORES)? },
            "bert" => Method::WordPieces,
            _ => {
                let map =
                    metadata.numbers("tokenizer.ggml.precompiled_charsmap")?.unwrap_or_default();
                // Some writers store it as signed bytes.
                let character_map = map.into_iter().map(|byte| byte as i16 as u8).collect();
                Method::Unigram { scores: for_each_token(SCORES)?, character_map }
            }
        };
        let [bos, cls, eos, unknown, separator] =
            ["bos", "cls", "eos", "unknown", "seperator"].map(|role| id_of(metadata, role));
        let (bos, eos, unknown, separator) = (bos?.or(cls?), eos?, unknown?, separator?);
        Ok(Self { tokens, method, bos, eos, unknown, separator, fields })
    }

    /// A template spells out BOS and EOS, so they are special whatever their type.
    pub fn is_special(&self, id: u32) -> bool {
        match self.tokens[id as usize].1 {
            TokenKind::Padding => false,
            kind => kind == TokenKind::Control || [self.bos, self.eos].contains(&Some(id)),
        }
    }

    /// Phi-3's added tokens take the white space after them, and a file has no way to say so.
    pub fn swallows_space(&self, text: &str) -> bool {
        matches!(self.method, Method::SentencePiece { .. })
            && self.fields.value("general.architecture").is_some_and(|name| name == "phi3")
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&text)
    }

    /// The value of `tokenizer.ggml.KEY`.
    pub fn setting<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.fields.get(&format!("tokenizer.ggml.{key}"))
    }

    /// The error for `tokenizer.ggml.KEY`.
    pub fn fault(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        self.fields.fault(&format!("tokenizer.ggml.{key}"), format!("{problem}; {REMEDY}"))
    }
}

fn kind(id: usize, text: &str, number: f64) -> Option<TokenKind> {
    // Older converters mark their padding as user-defined.
    let is_padding = text.is_empty() || (text.starts_with("[PAD") && text == format!("[PAD{id}]"));
    Some(match number {
        _ if is_padding => TokenKind::Padding,
        1.0 => TokenKind::Learned,
        2.0 | 3.0 => TokenKind::Control,
        4.0 => TokenKind::Added,
        5.0 => TokenKind::Padding,
        6.0 => TokenKind::Byte,
        _ => return None,
    })
}

fn id_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

fn id_of(metadata: &Metadata, role: &str) -> Result<Option<u32>> {
    let (fields, key) = (&metadata.fields, &id_key(role));
    let count = metadata.texts(TOKENS)?.map_or(usize::MAX, |tokens| tokens.iter().len());
    match fields.get::<i64>(key)? {
        // Both are how some converters write "none".
        Some(-1 | 0xffff_ffff) => Ok(None),
        Some(id) => match u32::try_from(id) {
            Ok(id) if (id as usize) < count => Ok(Some(id)),
            _ => Err(fields.fault(key, format!("is {id}, which is not in the vocabulary"))),
        },
        None if fields.value(MODEL).is_some_and(|model| model == "llama") => {
            let default = ROLES.iter().find(|known| known.1 == role).and_then(|known| known.2);
            Ok(default.filter(|&id| (id as usize) < count))
        }
        None => Ok(None),
    }
}

pub fn special_tokens(metadata: &Metadata) -> Result<SpecialTokens> {
    let mut special = SpecialTokens::new();
    let Some(tokens) = metadata.texts(TOKENS)? else { return Ok(special) };
    for (name, role, _) in ROLES {
        if let Some(text) = id_of(metadata, role)?.and_then(|id| tokens.iter().nth(id as usize)) {
            let origin = metadata.fields.place(&id_key(role));
            special.insert(name, Document { origin, text: text.into() });
        }
    }
    Ok(special)
}

pub fn stop_tokens(metadata: &Metadata) -> Result<Vec<u32>> {
    let mut stops = Vec::new();
    for role in ["eos", "eot", "eom"] {
        stops.extend(id_of(metadata, role)?);
    }
    // Ollama's converter keeps the whole list.
    let listed = metadata.numbers("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
    stops.extend(listed.into_iter().filter(|&id| id >= 0.0).map(|id| id as u32));
    let tokens = Vec::from_iter(metadata.texts(TOKENS)?.into_iter().flat_map(Texts::iter));
    // It ends Phi's turn, but only one part of gpt-oss's answer.
    let ends_a_turn = !tokens.contains(&"<|return|>");
    let is_end = |text: &str| ENDS_OF_TEXT.contains(&text) || (ends_a_turn && text == "<|end|>");
    stops.extend((0..).zip(tokens).filter(|(_, text)| is_end(text)).map(|(id, _)| id));
    Ok(stops)
}

/// Refuses a vocabulary that has tokens with no row in the embedding.
pub fn check_count(metadata: &Metadata, rows: usize) -> Result<()> {
    match metadata.texts(TOKENS)?.map(|tokens| tokens.iter().len()) {
        Some(count) if count > rows => {
            let problem = format!("has {count} tokens, but token_embd.weight has {rows} rows");
            Err(metadata.fields.fault(TOKENS, problem))
        }
        _ => Ok(()),
    }
}
