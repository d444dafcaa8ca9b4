//! How a vocabulary writes bytes, as told by the tokenizer's decoder.
//!
//! The crate's decoders turn whole texts into strings. A stream needs the bytes of one token, so
//! the decoders that language models use are recognised here, and any other is refused.

use serde_json::Value;
use tokenizers::Tokenizer;

use super::steps;

pub const SPACE_MARK: char = '▁';

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// GPT-2's: a printable character for each byte.
    ByteLevel,
    /// SentencePiece's: text with a mark for each space, and perhaps tokens such as `<0x0A>`.
    Marked { byte_tokens: bool, opening: Opening },
    /// WordPiece's: a token begins a word, unless it begins with `##`.
    Words,
}

/// What the first token of a text loses, to undo the space that encoding put before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Nothing,
    OneSpace,
    AllMarks,
}

impl Spelling {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self, String> {
        let steps = steps(tokenizer.get_decoder());
        Self::recognise(&steps).ok_or_else(|| {
            let found = Value::from(steps);
            format!("decoder is {found}; only byte-level, SentencePiece and WordPiece will do")
        })
    }

    fn recognise(steps: &[Value]) -> Option<Self> {
        let mark = SPACE_MARK.to_string();
        let (first, rest) = steps.split_first()?;
        let mut opening = match first["type"].as_str()? {
            "ByteLevel" if rest.is_empty() => return Some(Self::ByteLevel),
            "WordPiece" if rest.is_empty() && first["prefix"] == "##" => return Some(Self::Words),
            "Replace" if first["pattern"]["String"] == mark && first["content"] == " " => {
                Opening::Nothing
            }
            "Metaspace" if first["replacement"] == mark => {
                match first["prepend_scheme"].as_str()? {
                    "never" => Opening::Nothing,
                    _ => Opening::AllMarks,
                }
            }
            _ => return None,
        };
        let mut rest = rest.iter().peekable();
        let mut next = |kind: &str| rest.next_if(|step| step["type"] == kind);
        let byte_tokens = next("ByteFallback").is_some();
        if next("Fuse").is_some()
            && let Some(strip) = next("Strip")
        {
            let strips_one = strip["content"] == " " && strip["start"] == 1 && strip["stop"] == 0;
            opening = (strips_one && opening == Opening::Nothing).then_some(Opening::OneSpace)?;
        }
        rest.next().is_none().then_some(Self::Marked { byte_tokens, opening })
    }

    /// The bytes of a token in the middle of a text.
    pub fn bytes(self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => {
                let bytes: Option<_> = token.chars().map(byte_of_printable).collect();
                bytes.unwrap_or_else(|| token.into())
            }
            Self::Words => {
                token.strip_prefix("##").map_or_else(|| format!(" {token}"), String::from).into()
            }
            Self::Marked { byte_tokens, .. } => match byte_of_token(token) {
                Some(byte) if byte_tokens => vec![byte],
                _ => token.replace(SPACE_MARK, " ").into(),
            },
        }
    }

    /// The bytes of a token that opens a text, if they differ.
    pub fn opening_bytes(self, token: &str) -> Option<Vec<u8>> {
        match self {
            Self::Words | Self::Marked { opening: Opening::OneSpace, .. } => {
                self.bytes(token).strip_prefix(b" ").map(Vec::from)
            }
            Self::Marked { opening: Opening::AllMarks, .. } if token.contains(SPACE_MARK) => {
                Some(self.bytes(&token.replace(SPACE_MARK, "")))
            }
            _ => None,
        }
    }
}

/// Printable Latin-1 stands for itself. The 68 other bytes follow in order from U+0100.
fn byte_of_printable(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

fn byte_of_token(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
