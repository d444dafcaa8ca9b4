//! Our tokenizer as llguidance sees it.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::Tokenizer;
use crate::{Error, Result};

struct Lexicon {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

/// Special tokens and marks match no text: a grammar has to name them. It is told of no token that
/// ends a turn, since those differ by request.
pub fn factory(tokenizer: &Arc<Tokenizer>, vocabulary: usize) -> Result<ParserFactory> {
    let word = |token: u32| match tokenizer.token_bytes(token) {
        bytes if tokenizer.is_special(token) || tokenizer.marks().contains(&token) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
        }
        bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
        bytes => bytes.to_vec(),
    };
    let words = Vec::from_iter((0..vocabulary as u32).map(word));
    let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, INVALID_TOKEN), &words);
    let lexicon: TokEnv = Arc::new(Lexicon { trie, tokenizer: tokenizer.clone() });
    let mut factory = ParserFactory::new_simple(&lexicon).map_err(|error| {
        Error::invalid(format!("this vocabulary cannot be constrained: {error}"))
    })?;
    // Its reports would quote answers.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

impl TokenizerEnv for Lexicon {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces gets the tokens that the model is used to, unless the tokenizer
    /// would change it, as by a leading space.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let usual =
            str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode(text, false).ok());
        let spells_it =
            |tokens: &Vec<u32>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        usual.filter(spells_it).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
