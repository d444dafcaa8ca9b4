//! The rules for splitting text into words, which a GGUF file only names.
//!
//! Each is as the tokenizer.json of the models with that name has it.

use serde_json::{Value, json};

pub struct Rule {
    names: &'static [&'static str],
    /// Applied in turn. Each match becomes a word, and so does the text between two.
    patterns: &'static [&'static str],
    /// Whether NFC applies.
    pub composes: bool,
    /// Whether a word that is a token skips the merges.
    pub prefers_whole_words: bool,
    /// Unless the file says.
    pub adds_bos: bool,
}

const DIGIT: &str = r"\p{N}";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const CJK: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";

const fn rule(names: &'static [&str], patterns: &'static [&str]) -> Rule {
    Rule { names, patterns, composes: false, prefers_whole_words: false, adds_bos: false }
}

const RULES: [Rule; 11] = [
    rule(&["bloom"], &[BLOOM]),
    rule(&["deepseek-v3"], DEEPSEEK3),
    Rule { prefers_whole_words: true, ..rule(&["gpt-4o"], &[GPT4O]) },
    Rule { composes: true, ..rule(&["qwen35"], &[QWEN35]) },
    rule(&["gpt-2"], &[GPT2]),
    rule(&["smollm", "starcoder", "refact"], &[DIGIT, GPT2]),
    rule(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT]),
    rule(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    Rule { composes: true, ..rule(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    Rule {
        prefers_whole_words: true,
        adds_bos: true,
        ..rule(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3])
    },
    Rule { prefers_whole_words: true, adds_bos: true, ..rule(&["tekken", "pixtral"], &[TEKKEN]) },
];

impl Rule {
    pub fn named(name: &str) -> Option<&'static Self> {
        RULES.iter().find(|rule| rule.names.contains(&name))
    }

    pub fn names() -> Vec<&'static str> {
        RULES.iter().flat_map(|rule| rule.names).copied().collect()
    }

    pub fn pre_tokenizer(&self) -> Value {
        let splits = self.patterns.iter().map(|pattern| {
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated",
                "invert": false})
        });
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
            "use_regex": false});
        json!({"type": "Sequence", "pretokenizers": Vec::from_iter(splits.chain([bytes]))})
    }
}
