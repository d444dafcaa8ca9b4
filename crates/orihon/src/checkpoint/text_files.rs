//! Which files hold the tokenizer, its special tokens and the chat template.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Document, Folder, Json, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON, TOKENIZER_CONFIG,
    TOOLS_TEMPLATE, TokenList,
};
use crate::Result;

const KEY: &str = "chat_template";
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub enum TokenizerSource<'a> {
    /// A tokenizer.json, and the tokenizer_config.json beside it.
    Trained { definition: Document, config: Option<Json> },
    /// From a GGUF file.
    Listed(TokenList<'a>),
    /// Ids below 256 are bytes; the rest, up to `size`, are never encoded.
    Bytes { size: usize },
}

/// The text of each special token by its role, such as `eos_token`.
pub type SpecialTokens = BTreeMap<&'static str, Document>;

/// `name` is tokenizer.json, unless a user chose the file.
pub fn tokenizer(folder: &Folder, name: &str) -> Result<TokenizerSource<'static>> {
    let definition = folder.document(name)?.ok_or_else(|| folder.lacks(name))?;
    Ok(TokenizerSource::Trained { definition, config: folder.json(TOKENIZER_CONFIG)? })
}

pub fn special_tokens(folder: &Folder) -> Result<SpecialTokens> {
    let mut files = [folder.json(TOKENIZER_CONFIG)?, folder.json(SPECIAL_TOKENS)?];
    // The later file wins. As in transformers, that is the config if it lists its added tokens.
    if files[0].as_ref().is_some_and(|config| config.has("added_tokens_decoder")) {
        files.reverse();
    }
    let mut tokens = SpecialTokens::new();
    for file in files.iter().flatten() {
        for role in ROLES {
            let Some(value) = file.value(role) else { continue };
            let text = value.get("content").unwrap_or(value).as_str();
            let text =
                text.ok_or_else(|| file.fault(role, "must be a string or have a content"))?;
            tokens.insert(role, Document { origin: file.place(role), text: text.into() });
        }
    }
    Ok(tokens)
}

pub fn chat_template(folder: &Folder) -> Result<Option<Document>> {
    if let Some(template) = folder.document(TEMPLATE)? {
        let for_tools = folder.document(TOOLS_TEMPLATE)?.map(|own| own.text);
        let text = with_tool_use(&template.text, for_tools.as_deref());
        return Ok(Some(Document { text, ..template }));
    }
    for name in [TOKENIZER_CONFIG, TEMPLATE_JSON] {
        if let Some(file) = folder.json(name)?
            && let Some(template) = embedded_template(&file)?
        {
            return Ok(Some(template));
        }
    }
    Ok(None)
}

pub fn template_file(path: &Path) -> Result<Document> {
    let document = Document::read(path)?;
    if document.text.trim().is_empty() {
        return Err(document.fault("is empty, and so no chat template"));
    }
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(document);
    }
    let file = Json::parse(&document)?;
    embedded_template(&file)?.ok_or_else(|| file.missing(KEY))
}

/// One template that chooses as transformers does, for models that have another for tools.
pub fn with_tool_use(default: &str, tool_use: Option<&str>) -> String {
    let Some(tool_use) = tool_use else { return default.into() };
    // Jinja drops the newline that ends a template.
    let [default, tool_use] =
        [default, tool_use].map(|text| text.strip_suffix('\n').unwrap_or(text));
    format!("{{% if not tools +%}}{default}{{%+ else +%}}{tool_use}{{%+ endif %}}")
}

fn embedded_template(file: &Json) -> Result<Option<Document>> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    let text = if let Some(Value::Array(_)) = file.value(KEY) {
        let templates: Vec<Named> = file.get(KEY)?.unwrap_or_default();
        let named = |name| templates.iter().find(|own| own.name == name).map(|own| &*own.template);
        let default =
            named("default").ok_or_else(|| file.fault(KEY, "has no template named default"))?;
        Some(with_tool_use(default, named("tool_use")))
    } else {
        file.get(KEY)?
    };
    Ok(text.map(|text| Document { origin: file.place(KEY), text }))
}
