//! What to embed or to rerank.

/// Texts for [`Model::embed`](crate::Model::embed) or [`Model::rerank`](crate::Model::rerank), with
/// their settings. A text has at most 1 MiB.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Texts {
    pub(super) items: Vec<Item>,
    pub(super) truncate: Option<usize>,
    pub(super) dimensions: Option<usize>,
    pub(super) cache_salt: String,
}

#[derive(Debug, Clone)]
pub enum Item {
    Text(String),
    Tokens(Vec<u32>),
}

impl Texts {
    /// The tokenizer adds its special tokens to each.
    pub fn new(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            items: texts.into_iter().map(|text| Item::Text(text.into())).collect(),
            ..Self::default()
        }
    }

    /// Adds a text.
    pub fn with_text(mut self, text: impl Into<String>) -> Self {
        self.items.push(Item::Text(text.into()));
        self
    }

    /// Adds exactly these tokens, to be embedded.
    pub fn with_tokens(mut self, tokens: impl Into<Vec<u32>>) -> Self {
        self.items.push(Item::Tokens(tokens.into()));
        self
    }

    /// Cuts the end off a text that has more tokens than this, or than the model's context. A pair
    /// loses them from its longer text. Without it, such a text is refused.
    pub fn truncate(self, tokens: usize) -> Self {
        Self { truncate: Some(tokens), ..self }
    }

    /// Keeps this many leading values of each embedding, which suits models that were trained for
    /// it. Embeddings of length 1 get that length again.
    pub fn dimensions(self, count: usize) -> Self {
        Self { dimensions: Some(count), ..self }
    }

    /// As [`Request::cache_salt`](crate::Request::cache_salt).
    pub fn cache_salt(self, salt: impl Into<String>) -> Self {
        Self { cache_salt: salt.into(), ..self }
    }
}
