//! Makes an encoder from a GGUF file's list of tokens: the one that its tokenizer.json described.

use std::cmp::Reverse;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Tokenizer,
};

use super::spelling::SPACE_MARK;
use super::splitting::Rule;
use super::{contained, listed_encoders};
use crate::Result;
use crate::checkpoint::{Method, TokenKind, TokenList};

/// SentencePiece's own limit. Finding a piece's merges takes time quadratic in its length.
const MAX_PIECE_CHARACTERS: usize = 512;
/// Far above any in use. The matcher of added tokens takes time and memory for each byte.
const MAX_ADDED_BYTES: usize = 1 << 20;

/// The parts of a tokenizer.json around the vocabulary.
struct Recipe {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    merges: Merges,
    byte_fallback: bool,
    ignore_merges: bool,
    adds_bos: bool,
}

pub fn encoder(list: &TokenList) -> Result<Tokenizer> {
    let vocab = vocab(list)?;
    let recipe = match &list.method {
        Method::BytePairs { merges } => byte_pairs(list, &vocab, merges.iter())?,
        Method::SentencePiece { scores } => {
            sentencepiece(list, merges_by_score(list, &vocab, scores)?, true)?
        }
        Method::MarkedPairs { merges } => {
            sentencepiece(list, listed_merges(list, &vocab, merges.iter())?, false)?
        }
        Method::WordPieces => return listed_encoders::word_pieces(list),
        Method::Unigram { scores, character_map } => {
            return listed_encoders::unigram(list, scores, character_map);
        }
    };
    let post_processor = post_processor(list, recipe.adds_bos)?;
    let mut model = BPE::builder().ignore_merges(recipe.ignore_merges);
    if recipe.byte_fallback {
        let unknown = list.unknown.map(|id| list.tokens[id as usize].0);
        let unknown = unknown.filter(|unknown| vocab.contains_key(*unknown)).map(String::from);
        model = unknown.into_iter().fold(model, |model, unknown| model.unk_token(unknown));
        model = model.byte_fallback(true).fuse_unk(true);
    }
    let model = contained(|| model.vocab_and_merges(vocab, recipe.merges).build())
        .map_err(|problem| list.fault("merges", format!("is invalid: {problem}")))?;
    with_added_tokens(list, || {
        let mut encoder = Tokenizer::new(model);
        encoder
            .with_normalizer(parse::<NormalizerWrapper>(recipe.normalizer)?)?
            .with_pre_tokenizer(parse::<PreTokenizerWrapper>(recipe.pre_tokenizer)?)
            .with_post_processor(parse::<PostProcessorWrapper>(post_processor)?)
            .with_decoder(parse::<DecoderWrapper>(recipe.decoder)?);
        Ok(encoder)
    })
}

pub fn with_added_tokens(
    list: &TokenList,
    make: impl FnOnce() -> tokenizers::Result<Tokenizer>,
) -> Result<Tokenizer> {
    let added = added_tokens(list)?;
    let encoder = contained(|| {
        let mut encoder = make()?;
        encoder.add_tokens(added).map(|_| encoder)
    });
    encoder.map_err(|problem| list.fault("tokens", format!("is invalid: {problem}")))
}

/// Through text, since some of the crate's types borrow as they are read.
fn parse<T: DeserializeOwned>(component: Value) -> serde_json::Result<Option<T>> {
    serde_json::from_str(&component.to_string())
}

fn vocab(list: &TokenList) -> Result<Vocab> {
    let mut vocab = Vocab::with_capacity(list.tokens.len());
    for (id, &(text, kind)) in (0..).zip(&list.tokens) {
        if kind != TokenKind::Padding
            && let Some(first) = vocab.insert(text.into(), id)
        {
            return Err(list.fault("tokens", format!("has {text:?} twice, as {first} and {id}")));
        }
    }
    if vocab.is_empty() { Err(list.fault("tokens", "is empty")) } else { Ok(vocab) }
}

fn added_tokens(list: &TokenList) -> Result<Vec<AddedToken>> {
    let added = (0..).zip(&list.tokens).filter_map(|(id, &(text, kind))| {
        let is_special = list.is_special(id);
        (is_special || kind == TokenKind::Added).then(|| {
            AddedToken::from(text, is_special).normalized(false).rstrip(list.swallows_space(text))
        })
    });
    let added: Vec<_> = added.collect();
    if added.iter().map(|token| token.content.len()).sum::<usize>() > MAX_ADDED_BYTES {
        return Err(list.fault("token_type", "marks too much text as control or user-defined"));
    }
    Ok(added)
}

fn byte_pairs<'m>(
    list: &TokenList,
    vocab: &Vocab,
    merges: impl Iterator<Item = &'m str>,
) -> Result<Recipe> {
    let name: String = list.setting("pre")?.ok_or_else(|| list.fault("pre", "is missing"))?;
    let rule = Rule::named(&name).ok_or_else(|| {
        list.fault("pre", format!("is {name}; only {} are known", Rule::names().join(", ")))
    })?;
    Ok(Recipe {
        normalizer: if rule.composes { json!({"type": "NFC"}) } else { Value::Null },
        pre_tokenizer: rule.pre_tokenizer(),
        decoder: json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false}),
        merges: listed_merges(list, vocab, merges)?,
        byte_fallback: false,
        ignore_merges: rule.prefers_whole_words,
        adds_bos: rule.adds_bos,
    })
}

fn listed_merges<'m>(
    list: &TokenList,
    vocab: &Vocab,
    merges: impl Iterator<Item = &'m str>,
) -> Result<Merges> {
    // The crate panics on a merge that is longer than any token.
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    let merges = merges.enumerate().map(|(index, merge)| match merge.split_once(' ') {
        Some((left, right)) if left.len() + right.len() <= longest => {
            Ok((left.into(), right.into()))
        }
        _ => Err(list.fault("merges", format!("item {index} is not two halves of a token"))),
    });
    merges.collect()
}

fn sentencepiece(list: &TokenList, merges: Merges, prefixed_by_default: bool) -> Result<Recipe> {
    let mark = &*SPACE_MARK.to_string();
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", mark)];
    let mut decoders =
        vec![replace(mark, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if list.setting("add_space_prefix")?.unwrap_or(prefixed_by_default) {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": mark}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    if list.setting("remove_extra_whitespaces")? == Some(true) {
        return Err(list.fault("remove_extra_whitespaces", "is not supported"));
    }
    Ok(Recipe {
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer: Value::Null,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        merges,
        byte_fallback: true,
        ignore_merges: false,
        adds_bos: true,
    })
}

/// SentencePiece joins the neighbours that make the best piece, so each way to cut a piece in two
/// is a merge. Among equal scores it takes the leftmost pair, whose left half has grown longest.
fn merges_by_score(list: &TokenList, vocab: &Vocab, scores: &[f64]) -> Result<Merges> {
    let mut merges = Vec::new();
    let pieces = list.tokens.iter().zip(scores).enumerate();
    for (id, (&(piece, _), &score)) in pieces.filter(|(_, (t, _))| t.1 == TokenKind::Learned) {
        if piece.chars().count() > MAX_PIECE_CHARACTERS {
            let problem = format!("item {id} has over {MAX_PIECE_CHARACTERS} characters");
            return Err(list.fault("tokens", problem));
        }
        let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        let cuts =
            cuts.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right));
        merges.extend(cuts.map(|(left, right)| (score, left, right)));
    }
    merges.sort_by(|a, b| {
        let lengths = |left: &str, right: &str| Reverse((left.len(), right.len()));
        b.0.total_cmp(&a.0).then(lengths(a.1, a.2).cmp(&lengths(b.1, b.2)))
    });
    Ok(merges.into_iter().map(|(_, left, right)| (left.into(), right.into())).collect())
}

fn post_processor(list: &TokenList, adds_bos: bool) -> Result<Value> {
    let mut special = json!({});
    let mut mark = |role: &str, id: Option<u32>, by_default: bool| {
        let flag = format!("add_{role}_token");
        // Gemma 4 needs its start token, which early conversions deny. llama.cpp overrules them too.
        let is_needed = role == "bos" && matches!(list.method, Method::MarkedPairs { .. });
        if !is_needed && !list.setting(&flag)?.unwrap_or(by_default) {
            return Ok(None);
        }
        let missing = || list.fault(&format!("{role}_token_id"), format!("is needed for {flag}"));
        let id = id.ok_or_else(missing)?;
        special[role] = json!({"id": role, "ids": [id], "tokens": [list.tokens[id as usize].0]});
        Result::<_>::Ok(Some(json!({"SpecialToken": {"id": role, "type_id": 0}})))
    };
    let (bos, eos) = (mark("bos", list.bos, adds_bos)?, mark("eos", list.eos, false)?);
    let [first, second] = ["A", "B"].map(|id| Some(json!({"Sequence": {"id": id, "type_id": 0}})));
    let single = Vec::from_iter([&bos, &first, &eos].into_iter().flatten());
    // As RoBERTa joins two texts.
    let pair = Vec::from_iter([&bos, &first, &eos, &eos, &second, &eos].into_iter().flatten());
    Ok(json!({
        "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special,
    }))
}
