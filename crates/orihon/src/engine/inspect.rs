//! Describing and downloading a model without running it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::PathBuf;

use super::{KvType, ModelBuilder, Task};
use crate::checkpoint::Fetch;
use crate::model::{self, Architecture};
use crate::ops::{Element, Form};
use crate::{Result, text};

/// What a checkpoint is, and the memory that it needs.
#[derive(Debug)]
pub struct Description {
    /// Its file or folder, unless it is random.
    pub path: Option<PathBuf>,
    /// The architecture, such as `llama`.
    pub family: &'static str,
    /// What it is, such as `an embedding model`.
    pub role: &'static str,
    /// The number of layers.
    pub layers: usize,
    /// The number of values in its matrices.
    pub parameters: usize,
    /// The bytes of matrices in each format, largest first.
    pub formats: Vec<(String, usize)>,
    /// The bytes of all matrices on the CPU, if some are FP8, which it widens.
    pub widened_bytes: Option<usize>,
    /// The number of tokens.
    pub vocabulary: usize,
    /// The most tokens that it is made for.
    pub context: usize,
    /// The format that the cache is sized for.
    pub kv_type: KvType,
    /// The cache for one token, in all layers that keep keys.
    pub token_bytes: usize,
    /// The cache for a sequence that fills the context, with its windows and its recurrent state.
    pub context_bytes: usize,
    /// Where its chat template is, if it has one.
    pub chat_template: Option<String>,
    /// What it sets where a request says nothing.
    pub defaults: Vec<String>,
}

/// Checks all that loading would check before it opens a device. It downloads no weights.
pub fn describe(builder: &ModelBuilder) -> Result<Description> {
    let checkpoint = builder.open(Fetch::NoWeights)?;
    let architecture = builder.architecture(&checkpoint, None)?;
    let [role, _] = Task::of(&architecture).in_words();
    let Architecture { family, layers, context, program, .. } = architecture;
    let (tokenizer, template) = text::load(&checkpoint, None)?;
    let mut bytes = HashMap::<Element, usize>::new();
    for matrix in program.matrices() {
        let (element, size) = match matrix.fp8_tile() {
            Some([_, shared]) => {
                let scales = Element::F32.bytes(matrix.columns.div_ceil(shared));
                (Element::Fp8, matrix.rows * (matrix.columns + scales))
            }
            None => (matrix.element, matrix.bytes()),
        };
        *bytes.entry(element).or_default() += size;
    }
    let mut formats = Vec::from_iter(bytes.iter().map(|(kind, &bytes)| (kind.to_string(), bytes)));
    formats.sort_by_key(|(name, bytes)| (Reverse(*bytes), name.clone()));

    let kv_type = builder.kv_type.unwrap_or(KvType::F16);
    let head = |size: usize| kv_type.0.bytes(size.next_multiple_of(kv_type.0.block_values()));
    let (mut token_bytes, mut context_bytes) = (0, 0);
    for group in &program.groups {
        let (heads, sizes) = (group.layers * group.kv_heads, [group.head_size, group.value_size()]);
        if let Form::State { history, .. } = group.form {
            context_bytes +=
                Element::F32.bytes(heads * sizes[0] * sizes[1] + group.layers * history);
            continue;
        }
        let bytes = heads * (head(sizes[0]) + head(sizes[1]));
        token_bytes += bytes;
        context_bytes += bytes * group.window.unwrap_or(context);
    }
    Ok(Description {
        path: checkpoint.path().map(PathBuf::from),
        family,
        role,
        layers,
        parameters: program.matrices().map(|matrix| matrix.rows * matrix.columns).sum(),
        formats,
        widened_bytes: (bytes.contains_key(&Element::Fp8))
            .then(|| program.matrices().map(|matrix| matrix.bytes()).sum()),
        vocabulary: program.embedding().map_or(0, |table| table.rows).min(tokenizer.len()),
        context,
        kv_type,
        token_bytes,
        context_bytes,
        chat_template: template.and(checkpoint.chat_template()?).map(|source| source.origin),
        defaults: checkpoint.generation().in_words(),
    })
}

/// Downloads a hub model's revision as it is now, and gives its file or folder.
pub fn pull(builder: &ModelBuilder) -> Result<PathBuf> {
    let checkpoint = builder.open(Fetch::Newest)?;
    model::build(&checkpoint)?;
    Ok(checkpoint.path().map(PathBuf::from).unwrap_or_default())
}
