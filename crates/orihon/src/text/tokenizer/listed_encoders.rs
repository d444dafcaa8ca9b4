//! The two kinds of vocabulary that encoders' GGUF files list: WordPiece and Unigram.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::listed::with_added_tokens;
use super::spelling::SPACE_MARK;
use crate::Result;
use crate::checkpoint::{TokenKind, TokenList};

/// The file marks the pieces that begin a word, where WordPiece marks the others.
pub fn word_pieces(list: &TokenList) -> Result<Tokenizer> {
    let piece = |&(text, kind): &(&str, TokenKind)| match text.strip_prefix(SPACE_MARK) {
        Some(word) => word.into(),
        None if kind != TokenKind::Learned || text.starts_with("[unused") => text.into(),
        None => format!("##{text}"),
    };
    let vocab = Value::from_iter(list.tokens.iter().map(piece).zip(0..));
    let unknown = list.tokens[required(list, "unknown", list.unknown)? as usize].0;
    let lowercase = list.setting("normalizer.lowercase")?.unwrap_or(true);
    let strips_accents: Option<bool> = list.setting("normalizer.strip_accents")?;
    let definition = json!({
        "model": {"type": "WordPiece", "vocab": vocab, "unk_token": unknown,
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "lowercase": lowercase, "strip_accents": strips_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": false},
        "post_processor": around(list, "BertProcessing")?,
    });
    with_added_tokens(list, || definition.to_string().parse())
}

pub fn unigram(list: &TokenList, scores: &[f64], character_map: &[u8]) -> Result<Tokenizer> {
    let vocab = Value::from_iter(
        list.tokens.iter().zip(scores).map(|((text, _), score)| json!([text, score])),
    );
    let mut normalizers = Vec::new();
    if !character_map.is_empty() {
        let map = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, character_map);
        normalizers.push(json!({"type": "Precompiled", "precompiled_charsmap": map}));
    }
    let mut splitters = Vec::new();
    if list.setting("remove_extra_whitespaces")? == Some(true) {
        splitters.push(json!({"type": "WhitespaceSplit"}));
    }
    let prefixed = list.setting("add_space_prefix")?.unwrap_or(true);
    let spaces = json!({"type": "Metaspace", "replacement": SPACE_MARK,
        "prepend_scheme": if prefixed { "always" } else { "never" }});
    splitters.push(spaces.clone());
    let unknown = required(list, "unknown", list.unknown)?;
    let definition = json!({
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": unknown},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": spaces,
        "post_processor": around(list, "RobertaProcessing")?,
    });
    with_added_tokens(list, || definition.to_string().parse())
}

fn required(list: &TokenList, role: &str, id: Option<u32>) -> Result<u32> {
    id.ok_or_else(|| list.fault(&format!("{role}_token_id"), "is missing"))
}

/// The processor of this kind, which puts a token before a text and a separator after each.
fn around(list: &TokenList, kind: &str) -> Result<Value> {
    let token =
        |role, id| required(list, role, id).map(|id| json!([list.tokens[id as usize].0, id]));
    let (first, separator) =
        (token("bos", list.bos)?, token("seperator", list.separator.or(list.eos))?);
    let mut processor = json!({"type": kind, "cls": first, "sep": separator});
    if kind == "RobertaProcessing" {
        (processor["trim_offsets"], processor["add_prefix_space"]) = (false.into(), false.into());
    }
    Ok(processor)
}
